#include "targets.h"

#include <cmath>

namespace flashgrad::test {

const std::vector<Target>& targets() {
  static const std::vector<Target> all = {
      {"cpu_float64", cpu, AttentionKernel::cpu, float64},
      {"cpu_float32", cpu, AttentionKernel::cpu, float32},
      {"cpu_bfloat16", cpu, AttentionKernel::cpu, bfloat16},
      {"cuda_simple_float64", cuda, AttentionKernel::simple, float64},
      {"cuda_simple_float32", cuda, AttentionKernel::simple, float32},
      {"cuda_simple_bfloat16", cuda, AttentionKernel::simple, bfloat16},
      {"cuda_tensor_core", cuda, AttentionKernel::tensor_core, bfloat16},
      {"cuda_hopper", cuda, AttentionKernel::hopper, bfloat16},
      {"cpu_float16", cpu, AttentionKernel::cpu, float16},
      {"cuda_turing", cuda, AttentionKernel::turing, float16},
  };
  return all;
}

Tensor TargetTest::random(const Shape& shape) { return randn(shape, {target().dtype, target().device, true}); }

double TargetTest::tolerance() { return target().dtype == float64 ? 1e-12 : target().dtype == float32 ? 1e-5 : 1e-2; }

AttentionResult composed_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Composition& how) {
  const int64_t group = q.size(1) / k.size(1);
  const int64_t queries = q.size(2);
  const int64_t keys = k.size(2);
  const double scale = how.scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3))));
  Tensor scores = matmul(q, transpose(repeat_interleave(k, group, 1))) * scale;
  if (how.bias.defined()) scores = scores + how.bias;

  const Tensor position = reshape(arange(keys - queries, keys), {queries, 1});
  const Tensor no_key = position < (how.causal ? 0 : -queries);
  if (how.causal) scores = masked_fill(scores, arange(keys) > position && !no_key, -INFINITY);
  Tensor weights = masked_fill(softmax(scores), no_key, 0);
  if (how.keep.defined()) weights = weights * to(how.keep, q.dtype());
  return {matmul(weights, repeat_interleave(v, group, 1)),
          masked_fill(logsumexp(scores, -1), reshape(no_key, {queries}), -INFINITY)};
}

Tensor dropout_factors(const Target& target, const Shape& shape, double rate, uint64_t seed) {
  // Equal scores, and the identity for values, make the output the weights themselves.
  const TensorOptions options{target.dtype, target.device};
  const int64_t keys = shape[3];
  const Tensor out =
      attention(zeros({shape[0], shape[1], shape[2], 64}, options), zeros({shape[0], 1, keys, 64}, options),
                expand(eye(keys, options), {shape[0], 1, keys, keys}),
                {.dropout = rate, .kernel = target.kernel, .generator = Generator(seed)});
  return to(to(out, cpu) != 0, float64) / (1 - rate);
}

}  // namespace flashgrad::test
