#pragma once

#include "function.h"

namespace flashgrad {

struct GradcheckOptions {
  double eps = 1e-6;  ///< the step of the central difference
  double atol = 1e-7;
  double rtol = 1e-5;
};

struct GradcheckResult {
  bool passed = true;
  /// On failure: the input, its element, the output's element and both values.
  std::string message;

  explicit operator bool() const { return passed; }
};

/// Compares every entry of the Jacobian that backward gives with finite differences. The inputs that require gradients
/// are checked, and must be float64 leaves; they are nudged in place and restored, so a module's parameters can be
/// among them. The default generator is rewound for each call, so dropout keeps its mask.
GradcheckResult gradcheck(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                          const GradcheckOptions& options = {});

}  // namespace flashgrad
