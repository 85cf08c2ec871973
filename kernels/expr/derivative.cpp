// Forward-mode differentiation. An expression has few variables, and this way `where` picks the derivative of the
// branch that it took, so a NaN in the other does no harm. Each rule is linear in the gradient that it is given, so it
// serves for an operand's slope as well.
#include "partials.h"

namespace flashgrad::detail {
namespace {

using F = Formula;

/// A derivative, in which `no_value` stands for 0.
struct Slope {
  Value value = no_value;
  /// Whether a gate such as relu may have zeroed it. It then stays 0, even where a later factor is infinite, as in
  /// sqrt(relu(x)).
  bool is_gated = false;
};

Value unless_shut(Program& program, const Slope& slope, Value scaled) {
  return slope.is_gated ? program.apply(F::where, slope.value, scaled, program.literal(0.0)) : scaled;
}

/// The derivative of the instruction `value`, from those of the instructions before it.
Slope slope_of(Program& program, Value value, const std::vector<Slope>& slopes) {
  const Instruction instruction = program[value];
  const Formula formula = instruction.formula;
  const auto [a, b, c] = instruction.operands;
  const bool is_gate = formula == F::where || formula == F::maximum || formula == F::minimum || formula == F::relu;
  const bool scales = !is_gate && formula != F::add && formula != F::sub && formula != F::neg;
  Slope total;
  for (int i = 0; i < 3 && instruction.operands[i] != no_value; ++i) {
    const Slope& slope = slopes[instruction.operands[i]];
    if (slope.value == no_value) continue;
    Value term = partial(program, formula, i, {slope.value, a, b, c, value, instruction.slot == tie_goes_to_bound});
    if (term == no_value) continue;
    if (scales) term = unless_shut(program, slope, term);
    total.value = total.value == no_value ? term : program.apply(F::add, total.value, term);
    total.is_gated = total.is_gated || slope.is_gated || is_gate || formula == F::pow;
  }
  return total;
}

}  // namespace

Value differentiate(Program& program, Value result, Value by, Value incoming) {
  std::vector<Slope> slopes(program.size());
  for (const Value value : program.needed_for({result})) {
    if (value == by) {
      slopes[value] = {program.literal(1.0)};
    } else if (program[value].kind == Instruction::Kind::formula && !program[value].integer()) {
      slopes[value] = slope_of(program, value, slopes);
    }
  }
  const Slope& slope = slopes[result];
  if (incoming == no_value || slope.value == no_value) return slope.value;
  if (program.is_literal(slope.value, 1)) return incoming;
  return unless_shut(program, slope, program.apply(F::mul, slope.value, incoming));
}

}  // namespace flashgrad::detail
