#include "attention.h"

#include <cmath>
#include <utility>

#include "arithmetic.h"
#include "creation.h"
#include "elementwise.h"
#include "fuse.h"
#include "joining.h"
#include "matmul.h"
#include "reduction.h"
#include "support.h"
#include "tracing.h"
#include "views.h"

namespace flashgrad {
namespace {

using namespace detail;

/// Kernels count positions in 32 bits.
constexpr int64_t max_length = int64_t{1} << 30;

void check_inputs(const char* op, const Tensor& q, const Tensor& k, const Tensor& v) {
  check(q.defined() && k.defined() && v.defined(), "{}: q, k and v must be defined", op);
  check_same_device(op, {q, k, v});
  check_floating(op, q);
  check(autocast_dtype(q) == autocast_dtype(k) && autocast_dtype(q) == autocast_dtype(v),
        "{}: q, k and v must share a dtype: {}, {}, {}", op, q.dtype(), k.dtype(), v.dtype());
  const auto require = [&](bool holds, const char* rule) {
    check(holds, "{}: {}: q {}, k {}, v {}", op, rule, q.shape(), k.shape(), v.shape());
  };
  require(q.dim() == 4 && k.dim() == 4 && v.dim() == 4, "inputs must be [batch, heads, time, size]");
  require(q.size(0) == k.size(0) && q.size(0) == v.size(0), "batch sizes differ");
  require(k.size(1) == v.size(1) && k.size(2) == v.size(2), "k and v must have the same heads and length");
  require(k.size(1) == 0 ? q.size(1) == 0 : q.size(1) % k.size(1) == 0, "the key heads must divide the query heads");
  require(q.size(3) == k.size(3), "q and k must have the same head size");
  require(std::min(q.size(3), v.size(3)) >= 1 && std::max(q.size(3), v.size(3)) <= max_head_size,
          "head sizes must be from 1 to 256");
  require(std::max({q.size(0), q.size(1), q.size(2), k.size(2)}) <= max_length, "no size may exceed 2^30");
}

Shape score_shape(const Tensor& q, const Tensor& k) { return {q.size(0), q.size(1), q.size(2), k.size(2)}; }

/// x's values in `dtype`, with a last stride of 1.
Tensor kernel_form(const Tensor& x, DType dtype) {
  return with_dense_rows(x.dtype() == dtype ? x : values_as(x, dtype));
}

/// How the op's tensors hold q, k, v and the output. The kernels see each as [batch, heads, time, size].
struct Layout {
  int64_t packed_heads = 0;  ///< 0 for three separate tensors

  int inputs() const { return packed_heads == 0 ? 3 : 1; }
  Tensor output(const Tensor& x) const { return packed_heads == 0 ? x : heads_of(x, 0, packed_heads); }
  Tensors qkv(const Tensors& inputs) const {
    if (packed_heads == 0) return inputs;
    const Tensor& x = inputs[0];
    const int64_t kv_heads = (x.size(2) - packed_heads) / 2;
    return {heads_of(x, 0, packed_heads), heads_of(x, packed_heads, kv_heads),
            heads_of(x, packed_heads + kv_heads, kv_heads)};
  }

  static Tensor heads_of(const Tensor& x, int64_t first, int64_t count) {
    const Shape& strides = x.strides();
    return alias(x, {x.size(0), count, x.size(1), x.size(3)}, {strides[0], strides[2], strides[1], strides[3]},
                 first * strides[2]);
  }
};

/// What backward keeps of a call, apart from tensors.
struct Call {
  Layout layout;
  AttentionArgs args;
  std::optional<BoundVariant> variant;

  /// Returns whether there is any score to compute.
  bool point_at(const Tensors& inputs, const Tensor& out, const Tensor& lse) {
    const Tensors qkv = layout.qkv(inputs);
    args.q = view_of(qkv[0]);
    args.k = view_of(qkv[1]);
    args.v = view_of(qkv[2]);
    args.out = view_of(layout.output(out));
    args.lse = view_of(lse);
    args.variant = variant ? &*variant : nullptr;
    return args.q.numel() > 0 && args.k.numel() > 0;
  }
};

/// Backward recomputes the weights as exp(score - lse). If lse has lost precision, as under a bias of -1e9, all of a
/// row's weights are off by one factor. Every gradient is linear in the row's incoming gradients, so scaling those
/// corrects it.
void correct_rows(const Layout& layout, const Tensor& correction, Tensor& dout, Tensor& dlse) {
  const Tensor given = std::exchange(dout, allocate_like(dout));
  run_formula(Formula::mul, dout.dtype(), layout.output(dout), {layout.output(given), unsqueeze(correction, -1)});
  if (dlse.defined()) dlse = dlse * correction;
}

/// The node's inputs are the op's and then the captured tensors. It saves the output, the log-sum-exp, the correction,
/// and then those.
Tensors attention_backward(Call call, const Backward& pass) {
  const Tensor &out = pass.saved(0), &lse = pass.saved(1), &correction = pass.saved(2);
  const int count = call.layout.inputs();
  Tensors inputs, gradients;
  for (int i = 0; i < count; ++i) {
    inputs.push_back(pass.saved(3 + i));
    gradients.push_back(allocate_like(inputs[i]));
  }
  if (call.variant) {
    BoundVariant& variant = *call.variant;
    gradients.resize(count + variant.program.tensors.size());
    for (const ReadGradient& read : variant.read_gradients) {
      Tensor& gradient = gradients[count + read.slot];
      if (!gradient.defined()) gradient = zeros(variant.program.tensors[read.slot].shape, like(lse));
    }
    for (int i = count; i < std::ssize(gradients); ++i) {
      variant.program.tensors[i - count] = view_of(pass.saved(3 + i));
      variant.gradients.push_back(gradients[i].defined() ? view_of(gradients[i]) : View{.shape = {0}});
    }
  }
  if (!call.point_at(inputs, out, lse)) {
    for (int i = 0; i < count; ++i) fill_values(gradients[i], 0);
    return gradients;
  }

  Tensor dout = pass.grad(0).defined() ? kernel_form(pass.grad(0), out.dtype()) : zeros_like(out);
  Tensor dlse = dense(pass.grad(1), lse.dtype());
  if (correction.defined()) correct_rows(call.layout, correction, dout, dlse);
  const Tensors dqkv = call.layout.qkv(gradients);
  backend(out.device())
      .attention_backward({.forward = call.args,
                           .dq = view_of(dqkv[0]),
                           .dk = view_of(dqkv[1]),
                           .dv = view_of(dqkv[2]),
                           .dout = view_of(call.layout.output(dout)),
                           .dlse = view_of(dlse)});
  return gradients;
}

/// One call, checked and ready to run.
struct Attention {
  Attention(Layout layout, Tensors given, const AttentionOptions& options) : call{layout}, sources(std::move(given)) {
    const Tensors qkv = layout.qkv(sources);
    const Tensor &q = qkv[0], &k = qkv[1], &v = qkv[2];
    check_inputs("attention", q, k, v);
    const DType dtype = autocast_dtype(q);
    const Shape sizes = score_shape(q, k);
    call.args = {
        .scale = score_scale("attention", options, q.size(3)), .causal = options.causal, .kernel = options.kernel};
    for (const Tensor& source : sources) inputs.push_back(kernel_form(source, dtype));

    const TracedVariant traced(options, sizes);
    if (traced.changes_anything()) {
      VariantAndTensors bound = bind_variant(traced, sizes, wide(dtype), q.device());
      call.variant = std::move(bound.variant);
      captured = std::move(bound.captured);
    }
    Shape shape = {sizes[0], sizes[1], sizes[2], v.size(3)};
    if (layout.packed_heads != 0) std::swap(shape[1], shape[2]);
    out = allocate(shape, dtype, q.device());
    lse = allocate(sizes.sub(0, 3), wide(dtype), q.device());
    if (call.variant && call.variant->score != no_value) correction = allocate_like(lse);
    has_scores = call.point_at(inputs, out, lse);
    // Choosing the kernel now rejects a forced one that does not support the inputs, even if they are empty.
    kernel = backend(q.device()).attention_kernel(call.args);
  }

  AttentionResult run(const AttentionOptions& options) && {
    call.args.dropout = draw_dropout("attention", options.dropout, options.generator);
    if (has_scores) {
      AttentionArgs args = call.args;
      args.correction = view_of(correction);
      backend(out.device()).attention(args);
    } else {
      fill_values(out, 0);
      fill_values(lse, -math::infinity<double>());
    }
    Tensors saved = {out, lse, correction};
    saved.insert(saved.end(), inputs.begin(), inputs.end());
    saved.insert(saved.end(), captured.begin(), captured.end());
    sources.insert(sources.end(), captured.begin(), captured.end());
    const Tensors results = record_outputs({out, lse}, {.name = "attention",
                                                        .inputs = std::move(sources),
                                                        .saved = std::move(saved),
                                                        .backward = [call = std::move(call)](const Backward& pass) {
                                                          return attention_backward(call, pass);
                                                        }});
    return {results[0], results[1]};
  }

  Call call;
  Tensors sources;  ///< as the user gave them
  Tensors inputs;   ///< as the kernels take them
  Tensors captured;
  Tensor out, lse, correction;
  bool has_scores = false;
  AttentionKernel kernel = AttentionKernel::automatic;
};

}  // namespace

AttentionResult attention_with_lse(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  FG_OP;
  return Attention({}, {q, k, v}, options).run(options);
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  FG_OP;
  return attention_with_lse(q, k, v, options).output;
}

Tensor attention(const Tensor& qkv, int64_t heads, const AttentionOptions& options) {
  FG_OP;
  check(qkv.defined(), "attention: qkv must be defined");
  check(qkv.dim() == 4 && heads > 0 && qkv.size(2) > heads && (qkv.size(2) - heads) % 2 == 0,
        "attention: qkv must be [batch, time, heads + 2 kv_heads, size]: {} with {} heads", qkv.shape(), heads);
  return Attention({heads}, {qkv}, options).run(options).output;
}

AttentionKernel attention_kernel(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  return Attention({}, {q, k, v}, options).kernel;
}

Tensor attention_weights(const Tensor& q, const Tensor& k, const AttentionOptions& options) {
  FG_OP;
  constexpr const char* op = "attention_weights";
  check_inputs(op, q, k, k);
  const DType dtype = wide(autocast_dtype(q));
  const Autocast full_precision(float32);
  const Tensor keys = repeat_interleave(to(k, dtype), q.size(1) / std::max<int64_t>(k.size(1), 1), 1);

  const Tensor raw_scores = matmul(to(q, dtype) * score_scale(op, options, q.size(3)), transpose(keys));
  if (!has_variant(options) && !options.causal) return softmax(raw_scores);

  Tensors inputs = position_tensors(score_shape(q, k), q.device());
  Tensor scores;
  if (has_variant(options)) {
    const TracedVariant traced(options, score_shape(q, k));
    inputs.push_back(raw_scores);
    scores = to(run_fused(op, traced.masked_score(), traced.inputs, inputs), dtype);
  } else {
    // In plain ops, so that the trainer's report does not need NVRTC.
    scores = masked_fill(raw_scores, inputs[key_input] > inputs[query_input], -math::infinity<double>());
  }

  const Tensor no_key = all(scores == -math::infinity<double>(), -1, true);
  return masked_fill(softmax(masked_fill(scores, no_key, 0)), no_key, 0);
}

}  // namespace flashgrad
