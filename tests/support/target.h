// One attention kernel in one dtype, for tests that run on each.
#pragma once

#include "testing.h"

namespace flashgrad::test {

struct Target {
  std::string name;
  Device device;
  AttentionKernel kernel;
  DType dtype;

  /// Why this machine cannot run it; empty if it can.
  std::string obstacle() const;
  int64_t widest_head() const {
    return kernel == AttentionKernel::hopper || kernel == AttentionKernel::turing ? 128 : 256;
  }
  /// A leaf with these values, in the target's dtype and on its device.
  Tensor leaf(const Tensor& values) const;
  /// Leaves on the device: the first three (q, k and v) in the target's dtype, and other floats in at least float32.
  Tensors place(const Tensors& values) const;
};
inline std::ostream& operator<<(std::ostream& out, const Target& target) { return out << target.name; }

#define FG_SKIP_UNLESS_RUNS(target) \
  if (const std::string why = (target).obstacle(); !why.empty()) GTEST_SKIP() << why

/// Normal float64 values on the CPU that both 16-bit dtypes hold exactly, so that every target gets the same inputs.
Tensor exact_randn(const Shape& shape);

}  // namespace flashgrad::test
