// The kernels that every attention test runs on, and the composed attention that they are compared with.
#pragma once

#include "target.h"

namespace flashgrad::test {

const std::vector<Target>& targets();

/// A test whose body runs on each target.
class TargetTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override { FG_SKIP_UNLESS_RUNS(target()); }
  static const Target& target() { return GetParam(); }
  static Tensor random(const Shape& shape);
  static TensorOptions on_target() { return {target().dtype, target().device}; }
  /// For a comparison with float64 on the same inputs.
  static double tolerance();
};

struct Composition {
  bool causal = false;
  std::optional<double> scale;
  Tensor bias;  ///< added to the scores
  Tensor keep;  ///< multiplies the weights
};
/// Attention from plain ops, on the CPU, in the inputs' dtype.
AttentionResult composed_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Composition& how);

/// What dropout multiplies the weights [batch, heads, queries, keys <= 256] by, read from a target's output.
Tensor dropout_factors(const Target& target, const Shape& shape, double rate, uint64_t seed);

}  // namespace flashgrad::test
