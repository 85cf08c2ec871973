#include "elementwise_gradient.h"

#include "../kernels/expr/partials.h"
#include "creation.h"
#include "elementwise.h"
#include "views.h"

namespace flashgrad::detail {
namespace {

using Kind = Instruction::Kind;

struct Derivation {
  Derivation(Rule rule, int operand, bool at_once) {
    const auto input = [&](int slot) { return program.input(slot, false); };
    result = partial(
        program, rule.formula, operand,
        {input(rule_gradient), input(0), input(1), input(2), input(rule_output), rule.tie_goes_to_bound, at_once});
    steps = program.needed_for({result});
    last_use.resize(program.size());
    for (const Value step : steps) {
      for (const Value used : program[step].operands) {
        if (used != no_value) last_use[used] = step;
      }
    }
  }

  Program program{float64};
  Value result = no_value;
  std::vector<Value> steps, last_use;
};

const Derivation& derivation_of(Rule rule, int operand, bool at_once) {
  static auto& known = *new std::map<int, Derivation>;  // a static's destructor may still need it
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const int key = ((static_cast<int>(rule.formula) * 3 + operand) * 2 + int{rule.tie_goes_to_bound}) * 2 + int{at_once};
  return known.try_emplace(key, rule, operand, at_once).first->second;
}

/// Numbers are worked out on the host, so that they do not become tensors.
Operand apply_to_operands(Formula formula, const Operand& a, const Operand& b, const Operand& c) {
  const char* name = formula_name(formula);
  const int count = operand_count(formula);
  if (formula == Formula::where && a.number) return a.number->as<bool>() ? b : c;
  if (a.number && (count < 2 || b.number) && (count < 3 || c.number)) {
    double result = 0;
    with_formula<double>(formula, [&](auto row) {
      result = row(a.number->as<double>(), b.number.value_or(0).as<double>(), c.number.value_or(0).as<double>());
    });
    return result;
  }
  if (formula == Formula::not_equal && a.tensor.dtype() == boolean) return a;  // where's own condition
  if (gives_truth(formula)) return predicate(name, formula, a, b);
  return count == 1   ? elementwise(name, {formula}, {a})
         : count == 2 ? elementwise(name, {formula}, {a, b})
                      : elementwise(name, {formula}, {a, b, c});
}

/// Widens pow's operands: its derivative may overflow float16 where the gradient does not, and 16 bits would round
/// exponent - 1.
void widen_for_pow(RuleInputs& inputs, int operand) {
  const Tensor& grad = inputs[rule_gradient]->tensor;
  Operand &base = *inputs[0], &exponent = *inputs[1];
  if (operand == 1) {
    base = base.number ? full({}, *base.number, like(grad)) : to(base.tensor, grad.dtype());
  } else if (!exponent.number) {
    exponent = to(exponent.tensor, wide(grad.dtype()));
  } else if (base.tensor.dtype() == float16) {
    base = to(base.tensor, float32);
  }
}

}  // namespace

unsigned inputs_used(Rule rule, int operand) {
  const Derivation& derivation = derivation_of(rule, operand, false);
  return derivation.result == no_value ? 0 : derivation.program[derivation.result].depends;
}

Tensor operand_gradient(Rule rule, int operand, RuleInputs inputs) {
  const Derivation& derivation = derivation_of(rule, operand, !grad_enabled());
  if (derivation.result == no_value) return zeros_like(inputs[rule_gradient]->tensor);
  if (rule.formula == Formula::pow) widen_for_pow(inputs, operand);
  // As separate 16-bit ops, GELU's derivative would lose precision, and its cube would overflow float16.
  if (grad_enabled() && (rule.formula == Formula::gelu || rule.formula == Formula::gelu_exact)) {
    inputs[0] = to(inputs[0]->tensor, wide(inputs[0]->tensor.dtype()));
  }

  const Program& program = derivation.program;
  std::vector<Operand> values(program.size(), Operand(0));
  for (const Value step : derivation.steps) {
    const Instruction& instruction = program[step];
    const auto value = [&](int i) -> const Operand& { return values[std::max(instruction.operands[i], 0)]; };
    values[step] = instruction.kind == Kind::input     ? *inputs[instruction.slot]
                   : instruction.kind == Kind::literal ? Operand(instruction.number)
                   : instruction.kind == Kind::convert
                       ? value(0)
                       : apply_to_operands(instruction.formula, value(0), value(1), value(2));
    for (const Value used : instruction.operands) {
      if (used != no_value && derivation.last_use[used] == step) values[used] = 0;
    }
  }
  return values[derivation.result].tensor;
}

}  // namespace flashgrad::detail
