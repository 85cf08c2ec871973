// Runs the derivatives of kernels/expr/partials.cpp on tensors.
#pragma once

#include "support.h"

namespace flashgrad::detail {

/// A formula as an op applies it.
struct Rule {
  Formula formula = Formula::copy;
  bool tie_goes_to_bound = false;  ///< for one side of a clamp
};

/// What a derivative reads: the op's three operands, its output, and the output's gradient.
using RuleInputs = std::array<std::optional<Operand>, 5>;
inline constexpr int rule_output = 3, rule_gradient = 4;

/// A bit for each of the RuleInputs that the gradient of this operand needs.
unsigned inputs_used(Rule rule, int operand);

/// The gradient of an operand, in the output's shape. It is made of ops, which are recorded if gradients are enabled.
Tensor operand_gradient(Rule rule, int operand, RuleInputs inputs);

}  // namespace flashgrad::detail
