#include "references.h"

#include <cmath>

namespace flashgrad::test {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

Tensors nothing(const Shape& /*sizes*/) { return {}; }
Tensor per_batch(const Tensor& x) { return reshape(x, {-1, 1, 1, 1}); }
Tensor per_head(const Tensor& x) { return reshape(x, {-1, 1, 1}); }
Tensor pick(const Tensor& x, const Tensor& index) { return index_select(x, -1, flatten(index)); }

/// The first sequence has length 0.
Tensors lengths(const Shape& sizes) { return {arange(sizes[0]) * (sizes[3] / 2)}; }
/// Ids that are sorted in one sequence and recur in the next.
Tensors document_ids(const Shape& sizes) {
  const Tensor sorted = floor_divide(arange(sizes[3]) * 5, sizes[3] + 1);
  return {stack({floor_divide(sorted, 3), sorted % 2})};
}
Tensor same_document(const Tensor& ids, const Grid& at) {
  return reshape(pick(ids, at.query), {-1, 1, at.query.numel(), 1}) == reshape(ids, {-1, 1, 1, at.key.numel()});
}
Tensor in_window(const Grid& at, int64_t size) { return at.key <= at.query && at.key > at.query - size; }

std::vector<Reference> masks() {
  return {
      {"causal", nothing, [](const Tensors&) { return variants::causal(); },
       [](const Tensor& s, const Grid& at, const Tensors&) { return masked(s, at.key <= at.query); }},
      {"sliding_window", nothing, [](const Tensors&) { return variants::sliding_window(3); },
       [](const Tensor& s, const Grid& at, const Tensors&) { return masked(s, in_window(at, 3)); }},
      {"prefix_lm", nothing, [](const Tensors&) { return variants::prefix_lm(4); },
       [](const Tensor& s, const Grid& at, const Tensors&) { return masked(s, at.key <= at.query || at.key < 4); },
       false},
      {"prefix_lm_lengths", [](const Shape& sizes) { return Tensors{arange(sizes[0]) * (sizes[3] - 1)}; },
       [](const Tensors& x) { return variants::prefix_lm(x[0]); },
       [](const Tensor& s, const Grid& at, const Tensors& x) {
         return masked(s, at.key <= at.query || at.key < per_batch(x[0]));
       }},
      {"documents", document_ids, [](const Tensors& x) { return variants::documents(x[0]); },
       [](const Tensor& s, const Grid& at, const Tensors& x) { return masked(s, same_document(x[0], at)); }},
      {"documents_shared", [](const Shape& sizes) { return Tensors{to(select(document_ids(sizes)[0], 0, 1), uint8)}; },
       [](const Tensors& x) { return variants::documents(x[0]); },
       [](const Tensor& s, const Grid& at, const Tensors& x) { return masked(s, same_document(x[0], at)); }, false},
      {"key_padding", lengths, [](const Tensors& x) { return variants::key_padding(x[0]); },
       [](const Tensor& s, const Grid& at, const Tensors& x) { return masked(s, at.key < per_batch(x[0])); }},
      {"key_padding_flags",
       [](const Shape& sizes) {
         return Tensors{rand({sizes[0], sizes[3]}) < 0.6};
       },
       [](const Tensors& x) { return variants::key_padding(x[0]); },
       [](const Tensor& s, const Grid&, const Tensors& x) { return masked(s, unsqueeze(unsqueeze(x[0], 1), 1)); },
       false},
  };
}

Tensors slopes(const Shape& sizes) { return {arange(1, sizes[1] + 1, 1, {float64}) / 16}; }
Tensor with_alibi(const Tensor& s, const Grid& at, const Tensor& slopes) {
  return s - per_head(slopes) * abs(at.query - at.key);
}
Tensor plus_bias(const Tensor& s, const Grid& /*at*/, const Tensors& x) { return s + x[0]; }
Variant dense_bias(const Tensors& x) { return variants::dense_bias(x[0]); }

std::vector<Reference> biases() {
  return {
      {"alibi", nothing, [](const Tensors&) { return variants::alibi(2); },
       [](const Tensor& s, const Grid& at, const Tensors&) {
         return with_alibi(s, at, tensor({1 / 16.0, 1 / 256.0}, {2}, {float64}));
       },
       false},
      {"alibi_slopes", slopes, [](const Tensors& x) { return variants::alibi(x[0]); },
       [](const Tensor& s, const Grid& at, const Tensors& x) { return with_alibi(s, at, x[0]); }},
      {"soft_cap", nothing, [](const Tensors&) { return variants::soft_cap(1.5); },
       [](const Tensor& s, const Grid&, const Tensors&) { return 1.5 * tanh(s / 1.5); }},
      {"relative_bias",
       [](const Shape& sizes) {
         return Tensors{exact_randn({sizes[1], sizes[3] / 4 * 2 + 1})};
       },
       [](const Tensors& x) { return variants::relative_bias(x[0]); },
       [](const Tensor& s, const Grid& at, const Tensors& x) {
         const int64_t reach = x[0].size(1) / 2;
         return s + reshape(pick(x[0], clamp(at.key - at.query, -reach, reach) + reach), s.shape().sub(1, 4));
       }},
      {"dense_bias", [](const Shape& sizes) { return Tensors{exact_randn(sizes.sub(1, 4))}; }, dense_bias, plus_bias},
      {"dense_bias_by_key",
       [](const Shape& sizes) {
         return Tensors{exact_randn({sizes[0], 1, 1, sizes[3]})};
       },
       dense_bias, plus_bias, false},
      {"composed",
       [](const Shape& sizes) {
         return Tensors{slopes(sizes)[0], document_ids(sizes)[0]};
       },
       [](const Tensors& x) {
         return variants::alibi(x[0]) & variants::soft_cap(2) &
                (variants::sliding_window(2) | variants::documents(x[1]));
       },
       [](const Tensor& s, const Grid& at, const Tensors& x) {
         return masked(2 * tanh(with_alibi(s, at, x[0]) / 2), in_window(at, 2) || same_document(x[1], at));
       },
       false},
  };
}

}  // namespace

Grid::Grid(const Shape& sizes)
    : batch(per_batch(arange(sizes[0]))),
      head(per_head(arange(sizes[1]))),
      query(unsqueeze(arange(sizes[3] - sizes[2], sizes[3]), 1)),
      key(arange(sizes[3])) {}

Tensor masked(const Tensor& scores, const Tensor& kept) { return where(kept, scores, -infinity); }

Tensor scaled_scores(const Tensor& q, const Tensor& k) {
  return matmul(q, transpose(repeat_interleave(k, q.size(1) / k.size(1), 1))) / std::sqrt(q.size(3));
}

Tensor weights_of(const Tensor& scores) {
  const Tensor has_key = any(scores != -infinity, -1, true);
  return where(has_key, softmax(where(has_key, scores, 0)), 0);
}

Tensor mix(const Tensor& weights, const Tensor& v) {
  return matmul(weights, repeat_interleave(v, weights.size(1) / v.size(1), 1));
}

const std::vector<Reference>& references() {
  static const std::vector<Reference> all = [] {
    std::vector<Reference> list = masks();
    for (Reference& reference : biases()) list.push_back(std::move(reference));
    return list;
  }();
  return all;
}

const Reference& reference_named(std::string_view name) {
  for (const Reference& reference : references()) {
    if (reference.name == name) return reference;
  }
  throw Error("no reference is called " + std::string(name));
}

const std::vector<Target>& variant_targets() {
  static const std::vector<Target> all = {
      {"cpu_float64", cpu, AttentionKernel::cpu, float64},
      {"cpu_float32", cpu, AttentionKernel::cpu, float32},
      {"cpu_bfloat16", cpu, AttentionKernel::cpu, bfloat16},
      {"cuda_simple_float64", cuda, AttentionKernel::simple, float64},
      {"cuda_simple_float32_gpu_only", cuda, AttentionKernel::simple, float32},
      {"cuda_tensor_core", cuda, AttentionKernel::tensor_core, bfloat16},
      {"cuda_hopper", cuda, AttentionKernel::hopper, bfloat16},
      {"cuda_turing", cuda, AttentionKernel::turing, float16},
  };
  return all;
}

Tensors attention_inputs(const Shape& sizes, int64_t size, const Tensors& others) {
  const Shape keys = {sizes[0], (sizes[1] + 1) / 2, sizes[3], size};
  Tensors inputs = {exact_randn({sizes[0], sizes[1], sizes[2], size}), exact_randn(keys), exact_randn(keys)};
  inputs.insert(inputs.end(), others.begin(), others.end());
  return inputs;
}

void expect_agreement(const Target& kernel, const Tensors& inputs, const Function& fused, const Function& composed) {
  // bfloat16 rounds by up to 2^-8 each time, and a gradient passes through several roundings.
  const double tolerance = kernel.dtype == float64 ? 1e-11 : kernel.dtype == float32 ? 2e-5 : 2e-2;
  const Tensors exact = variant_targets()[0].place(inputs);
  const Tensors placed = kernel.place(inputs);
  const Tensor expected = composed(exact);
  const Tensor actual = fused(placed);
  EXPECT_LE(relative_error(actual, expected), tolerance);

  // With noise alone, a gradient that sums over the whole output could cancel to nearly nothing but rounding errors.
  const Tensor incoming = to(to(exact_randn(expected.shape()) + detach(expected), bfloat16), float64);
  backward(expected, {.grad_outputs = {incoming}});
  backward(actual, {.grad_outputs = {to(to(incoming, actual.dtype()), kernel.device)}});
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!exact[i].grad().defined()) continue;
    const Tensor gradient = placed[i].grad().defined() ? placed[i].grad() : zeros_like(placed[i]);
    // A gradient that is 0 in theory has no relative error to speak of.
    if (close(gradient, exact[i].grad(), 1e-13)) continue;
    EXPECT_LE(relative_error(gradient, exact[i].grad()), tolerance) << "the gradient of input " << i;
  }
}

}  // namespace flashgrad::test
