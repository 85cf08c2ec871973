#include "linear_attention.h"

#include <cmath>

#include "creation.h"
#include "support.h"

namespace flashgrad {

using namespace detail;

namespace {

constexpr const char* linear_op = "linear_attention";

void check_linear_inputs(const Tensor& q, const Tensor& k, const Tensor& v, const LinearAttentionOptions& options) {
  check(q.defined() && k.defined() && v.defined(), "{}: q, k and v must be defined", linear_op);
  check_same_device(linear_op, {q, k, v, options.log_decay, options.beta, options.state});
  check_floating(linear_op, q);
  check(autocast_dtype(q) == autocast_dtype(k) && autocast_dtype(q) == autocast_dtype(v),
        "{}: q, k and v must share a dtype: {}, {}, {}", linear_op, q.dtype(), k.dtype(), v.dtype());
  check(q.dim() == 4 && v.dim() == 4 && q.shape() == k.shape() && q.shape().sub(0, 3) == v.shape().sub(0, 3),
        "{}: needs q and k [batch, heads, time, size] and v [batch, heads, time, value_size]: q {}, k {}, v {}",
        linear_op, q.shape(), k.shape(), v.shape());
  check(std::min(q.size(3), v.size(3)) >= 1 && std::max(q.size(3), v.size(3)) <= 256,
        "{}: head sizes must be from 1 to 256: q {}, v {}", linear_op, q.shape(), v.shape());
  const auto require = [&](const char* name, const Tensor& x, const Shape& shape) {
    if (!x.defined()) return;
    check(is_floating(x.dtype()) && x.shape() == shape, "{}: {} must be floating and {}, not {} {}", linear_op, name,
          shape, x.dtype(), x.shape());
  };
  require("log_decay", options.log_decay, q.shape().sub(0, 3));
  require("beta", options.beta, q.shape().sub(0, 3));
  require("the state", options.state, {q.size(0), q.size(1), q.size(3), v.size(3)});
}

/// `inputs` are q, k, v, log_decay and beta, as the kernels take them.
LinearAttentionArgs arguments_for(const Tensors& inputs, const Tensor& kept, double scale) {
  return {.q = view_of(inputs[0]),
          .k = view_of(inputs[1]),
          .v = view_of(inputs[2]),
          .log_decay = view_of(inputs[3]),
          .beta = view_of(inputs[4]),
          .kept = view_of(kept),
          .scale = scale};
}

/// The five inputs are saved, and then what the kernel kept. The sixth input is the first state.
Tensors linear_gradients(const Backward& pass, const Shape& state_shape, double scale) {
  Tensors inputs, gradients;
  for (int i = 0; i < 5; ++i) {
    inputs.push_back(pass.saved(i));
    gradients.push_back(inputs[i].defined() && (i != 3 || pass.needs(i)) ? allocate_like(inputs[i]) : Tensor());
  }
  const Tensor& v = inputs[2];
  const Tensor dlast = dense(pass.grad(1), wide(v.dtype()));
  gradients.push_back(v.numel() == 0  ? dlast
                      : pass.needs(5) ? allocate(state_shape, wide(v.dtype()), v.device())
                                      : Tensor());
  if (v.numel() == 0) return gradients;
  const Tensor dout = pass.grad(0).defined() ? with_dense_rows(values_as(pass.grad(0), v.dtype())) : zeros_like(v);
  backend(v.device())
      .linear_attention_backward({arguments_for(inputs, pass.saved(5), scale), view_of(dout), view_of(dlast),
                                  view_of(gradients[0]), view_of(gradients[1]), view_of(gradients[2]),
                                  view_of(gradients[3]), view_of(gradients[4]), view_of(gradients[5])});
  return gradients;
}

}  // namespace

LinearAttentionResult linear_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                       const LinearAttentionOptions& options) {
  FG_OP;
  check_linear_inputs(q, k, v, options);
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3))));
  check(std::isfinite(scale), "{}: the scale must be finite, not {}", linear_op, scale);
  const DType dtype = autocast_dtype(q);
  const Tensors sources = {q, k, v, options.log_decay, options.beta, options.state};
  Tensors saved;
  for (const Tensor& x : {q, k, v}) saved.push_back(with_dense_rows(x.dtype() == dtype ? x : values_as(x, dtype)));
  for (const Tensor& x : {options.log_decay, options.beta}) saved.push_back(dense(x, wide(dtype)));

  const Shape state_shape = {q.size(0), q.size(1), q.size(3), v.size(3)};
  const Tensor out = allocate(v.shape(), dtype, q.device());
  const Tensor first = dense(options.state, wide(dtype));
  const Tensor last = allocate(state_shape, wide(dtype), q.device());
  Tensor kept;
  if (out.numel() > 0) {
    Backend& kernels = backend(q.device());
    LinearAttentionArgs args = arguments_for(saved, {}, scale);
    if (needs_grad(sources)) kept = allocate({kernels.linear_attention_kept_bytes(args)}, uint8, q.device());
    args.kept = view_of(kept);
    args.out = view_of(out);
    args.first_state = view_of(first);
    args.last_state = view_of(last);
    kernels.linear_attention(args);
  } else {
    first.defined() ? copy_values(last, first) : fill_values(last, 0);
  }
  saved.push_back(kept);
  const auto backward = [state_shape, scale](const Backward& pass) {
    return linear_gradients(pass, state_shape, scale);
  };
  const Tensors results = record_outputs({out, last}, {linear_op, sources, std::move(saved), backward});
  return {results[0], results[1]};
}

}  // namespace flashgrad
