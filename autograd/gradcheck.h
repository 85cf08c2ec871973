#pragma once

#include "function.h"

namespace flashgrad {

struct GradcheckOptions {
  /// The first step of the finite differences, relative to the input's magnitude. If that is inconclusive, steps from
  /// 1e-14 upwards are tried, and their agreement bounds the error from rounding and curvature.
  double eps = 1e-6;
  double atol = 0;  ///< this and `rtol` are allowed on top of that error bound
  double rtol = 1e-5;
  /// For large inputs: compares along a few random directions, so the cost does not grow with the number of elements.
  /// It locates a wrong element by bisection.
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
  /// Entries that passed but prove little, because they lie at a kink or are lost in the output's rounding. At a kink,
  /// any slope between the two sides passes.
  int64_t undecided = 0;

  explicit operator bool() const { return passed; }
};

/// Compares every entry of the Jacobian that backward gives with finite differences. It also checks that `function` is
/// deterministic, and that backward is linear in its incoming gradient, for both signs and magnitudes from 2^-60 to
/// 2^60. Infinite outputs, as from a mask, are skipped.
///
/// The inputs that require gradients are checked, and must be float64 leaves; they are perturbed in place and restored.
/// The default generator is rewound for each call, so dropout keeps its mask.
GradcheckResult gradcheck(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                          const GradcheckOptions& options = {});

}  // namespace flashgrad
