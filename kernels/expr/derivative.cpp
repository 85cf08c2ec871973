// Forward-mode differentiation. An expression has few variables, and this way `where` picks the derivative of the
// branch that it took, so a NaN in the other does no harm.
#include <set>

#include "../check.h"
#include "program.h"

namespace flashgrad::detail {
namespace {

using F = Formula;

/// Writes derivatives, in which `no_value` stands for 0.
class Rules {
 public:
  explicit Rules(Program& program) : program_(program) {}

  /// The derivative of y = formula(operands), from those of the operands.
  Value derivative(Value y, const std::array<Value, 3>& slopes) {
    const Formula formula = program_[y].formula;
    const auto [a, b, c] = program_[y].operands;
    const auto [da, db, dc] = slopes;
    switch (formula) {
      case F::where:
        return choose(a, db, dc);
      case F::maximum:
      case F::minimum: {
        const Value tied = program_[y].slot == tie_goes_to_bound ? db : times(plus(da, db), real(0.5));
        const Value b_wins = formula == F::maximum ? op(F::less, a, b) : op(F::less, b, a);
        return choose(b_wins, db, choose(op(F::equal, a, b), tied, da));
      }
      case F::relu:
        return choose(op(F::less_equal, y, real(0)), no_value, da);
      case F::add:
        return plus(da, db);
      case F::sub:
        return plus(da, negative(db));
      case F::mul:
        return plus(times(da, b), times(db, a));
      case F::div: {
        const Value slope = plus(da, negative(times(db, y)));
        return unless_shut(slope, op(F::div, slope, b));
      }
      case F::remainder:
        return plus(da, negative(times(db, op(F::floor_divide, a, b))));
      case F::pow: {
        const Value by_base = op(F::mul, b, op(F::pow, a, op(F::sub, b, real(1))));
        const Value by_exponent = op(F::mul, y, op(F::log, a));
        return plus(times(da, choose(b, by_base, no_value)), times(db, choose(a, by_exponent, no_value)));
      }
      default:
        return times(da, unary_slope(formula, a, y));
    }
  }

  Value times(Value slope, Value factor) {
    if (slope == no_value || factor == no_value) return no_value;
    return program_.is_literal(slope, 1) ? factor : unless_shut(slope, op(F::mul, slope, factor));
  }

 private:
  Value unary_slope(Formula formula, Value x, Value y) {
    switch (formula) {
      case F::neg:
        return real(-1);
      case F::abs:
        return op(F::sign, x);
      case F::exp:
        return y;
      case F::expm1:
        return op(F::exp, x);
      case F::log:
        return op(F::div, real(1), x);
      case F::log1p:
        return op(F::div, real(1), op(F::add, real(1), x));
      case F::sqrt:
        return op(F::div, real(0.5), y);
      case F::rsqrt:
        return op(F::div, op(F::mul, real(-0.5), y), x);
      case F::sin:
        return op(F::cos, x);
      case F::cos:
        return op(F::neg, op(F::sin, x));
      case F::tanh:
        return op(F::sub, real(1), op(F::mul, y, y));
      case F::erf:  // 2 / sqrt(pi) * exp(-x^2)
        return op(F::mul, real(1.1283791670955126), op(F::exp, op(F::neg, op(F::mul, x, x))));
      case F::sigmoid:
        return op(F::mul, y, op(F::sub, real(1), y));
      case F::softplus:
        return op(F::sigmoid, x);
      case F::gelu:
        return op(F::gelu_backward, real(1), x);
      case F::sign:
      case F::floor:
      case F::ceil:
      case F::round:
      case F::floor_divide:
      case F::equal:
      case F::not_equal:
      case F::less:
      case F::less_equal:
      case F::logical_and:
      case F::logical_or:
        return no_value;
      default:
        fail("an expression cannot differentiate {}", formula_name(formula));
    }
  }

  Value real(double value) { return program_.literal(value); }
  Value op(Formula formula, Value a, Value b = no_value) { return a == no_value ? a : program_.apply(formula, a, b); }
  Value negative(Value x) { return gated_if(gated_.contains(x), op(F::neg, x)); }
  Value plus(Value a, Value b) {
    if (a == no_value || b == no_value) return a == no_value ? b : a;
    return gated_if(gated_.contains(a) || gated_.contains(b), op(F::add, a, b));
  }
  Value choose(Value condition, Value a, Value b) {
    if (a == b) return a;
    return gated_if(true,
                    program_.apply(F::where, condition, a == no_value ? real(0) : a, b == no_value ? real(0) : b));
  }
  /// A slope that a gate has shut stays 0, even where a later factor is infinite, as in sqrt(relu(x)).
  Value unless_shut(Value slope, Value scaled) {
    return gated_.contains(slope) ? choose(slope, scaled, no_value) : scaled;
  }
  Value gated_if(bool gated, Value slope) {
    if (gated) gated_.insert(slope);
    return slope;
  }

  Program& program_;
  std::set<Value> gated_;
};

}  // namespace

Value differentiate(Program& program, Value result, Value by, Value incoming) {
  Rules rules(program);
  std::vector<Value> slopes(program.size(), no_value);
  const auto slope_of = [&](Value value) { return value == no_value ? no_value : slopes[value]; };

  for (const Value value : program.needed_for({result})) {
    const Instruction instruction = program[value];
    const auto [a, b, c] = instruction.operands;
    const std::array<Value, 3> known = {slope_of(a), slope_of(b), slope_of(c)};
    if (value == by) {
      slopes[value] = program.literal(1.0);
    } else if (!instruction.integer && known != std::array{no_value, no_value, no_value}) {
      slopes[value] = rules.derivative(value, known);
    }
  }
  return incoming == no_value ? slopes[result] : rules.times(slopes[result], incoming);
}

}  // namespace flashgrad::detail
