#pragma once

#include "function.h"

namespace flashgrad {

struct GradcheckOptions {
  /// The first step of the finite differences, relative to the input's size. Other steps are tried where it is in
  /// doubt.
  double eps = 1e-6;
  double atol = 0;  ///< beyond the allowance for rounding, which the check works out
  double rtol = 1e-5;
  /// For large inputs: compares along a few random directions, so the cost does not grow with the number of elements.
  bool quick = false;
  /// What messages call the inputs, in place of their positions.
  std::vector<std::string> names;
};

struct [[nodiscard("gradcheck does not throw for a wrong gradient: test its result")]] GradcheckResult {
  bool passed = true;
  /// On failure: the first mismatch, then how many each input has, and their pattern.
  std::string message;
  int64_t compared = 0;
  int64_t mismatches = 0;
  /// Entries at a kink, or lost in the output's rounding. They fit a wide range of slopes, and so prove little.
  int64_t undecided = 0;

  explicit operator bool() const { return passed; }
};

/// Compares every entry of the Jacobian that backward gives with finite differences, and checks that backward is linear
/// in its incoming gradient. The inputs that require gradients are checked, and must be float64 leaves; they are nudged
/// in place and restored. The default generator is rewound for each call, so dropout keeps its mask.
GradcheckResult gradcheck(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                          const GradcheckOptions& options = {});

}  // namespace flashgrad
