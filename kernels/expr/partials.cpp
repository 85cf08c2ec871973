#include "partials.h"

#include <numbers>

#include "../check.h"

namespace flashgrad::detail {
namespace {

/// A constant, or a value of a program. Arithmetic on it adds instructions, so the rules below and the rows of
/// formulas.h can be written as they would be for a float.
class Term {
 public:
  Term(double constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor)
  Term(Program& program, Value value) : program_(&program), value_(value) {}

  Value in(Program& program) const { return program_ != nullptr ? value_ : program.literal(constant_); }
  bool is(double number) const {
    return program_ != nullptr ? program_->is_literal(value_, number) : constant_ == number;
  }

  /// At least one operand must not be a constant.
  static Term of(Formula formula, Term a, Term b = {}, Term c = {}) {
    Program& program = *(a.program_ != nullptr ? a : b.program_ != nullptr ? b : c).program_;
    const int count = operand_count(formula);
    const std::array values = {a.in(program), count > 1 ? b.in(program) : no_value,
                               count > 2 ? c.in(program) : no_value};
    return {program, program.apply(formula, values[0], values[1], values[2])};
  }

  friend Term operator-(Term a) { return of(Formula::neg, a); }
  friend Term operator+(Term a, Term b) { return of(Formula::add, a, b); }
  friend Term operator-(Term a, Term b) { return of(Formula::sub, a, b); }
  friend Term operator*(Term a, Term b) { return a.is(1) ? b : b.is(1) ? a : of(Formula::mul, a, b); }
  friend Term operator/(Term a, Term b) { return of(Formula::div, a, b); }
  friend Term operator==(Term a, Term b) { return of(Formula::equal, a, b); }
  friend Term operator<(Term a, Term b) { return of(Formula::less, a, b); }
  friend Term operator<=(Term a, Term b) { return of(Formula::less_equal, a, b); }
  friend Term operator>(Term a, Term b) { return b < a; }
  friend Term operator&&(Term a, Term b) { return of(Formula::logical_and, a, b); }
  friend Term select(Term condition, Term a, Term b) { return of(Formula::where, condition, a, b); }
  friend Term pow(Term a, Term b) { return of(Formula::pow, a, b); }
  friend Term floor_divide(Term a, Term b) { return of(Formula::floor_divide, a, b); }
#define FG_FUNCTION(name) \
  friend Term name(Term x) { return of(Formula::name, x); }
  FG_FUNCTION(sign)
  FG_FUNCTION(square)
  FG_FUNCTION(exp)
  FG_FUNCTION(log)
  FG_FUNCTION(sin)
  FG_FUNCTION(cos)
  FG_FUNCTION(erf)
  FG_FUNCTION(sigmoid)
#undef FG_FUNCTION

 private:
  Program* program_ = nullptr;
  Value value_ = no_value;
  double constant_ = 0;
};

/// The gradient of one side of a maximum or a minimum. A tie gives each side half.
Term share(Term g, Term loses, Term tied) { return select(loses, 0, select(tied, g / 2, g)); }

Term rule(Formula formula, int operand, Term g, Term a, Term b, Term c, Term y, const Point& point) {
  using F = Formula;
  using namespace math;
  const auto backward = [&]<class Row>(Row row, Term saved) {
    return point.at_once ? Term::of(Row::row, g, saved, b) : row(g, saved, b);
  };
  const bool first = operand == 0;
  if (point.tie_goes_to_bound) {
    const Term is_free = formula == F::maximum ? a > b : a < b;
    return first ? select(is_free, g, 0) : select(is_free, 0, g);
  }
  // clang-format off
  switch (formula) {
    case F::add:          return g;
    case F::sub:          return first ? g : -g;
    case F::neg:          return -g;
    case F::mul:          return g * (first ? b : a);
    case F::multiply_add: return operand == 2 ? g : g * (first ? b : a);
    case F::div:          return first ? g / b : -g * (y / b);
    case F::remainder:    return first ? g : -g * floor_divide(a, b);
    case F::pow:          return g * (first ? select(b == 0, 0, b * pow(a, b - 1)) : y * log(select(a == 0 && 0 <= b, 1, a)));
    case F::maximum:      return share(g, first ? a < b : b < a, a == b);
    case F::minimum:      return share(g, first ? b < a : a < b, a == b);
    case F::lerp:         return first ? g - g * c : operand == 1 ? g * c : g * (b - a);
    case F::where:        return first ? 0 : operand == 1 ? select(a, g, 0) : select(a, 0, g);
    case F::abs:          return g * sign(a);
    case F::sqrt:         return g / (2 * y);
    case F::rsqrt:        return g * (-0.5 * y * square(y));
    case F::exp:          return g * y;
    case F::expm1:        return g * exp(a);
    case F::log:          return g / a;
    case F::log1p:        return g / (a + 1);
    case F::sin:          return g * cos(a);
    case F::cos:          return -g * sin(a);
    case F::erf:          return g * (2 * std::numbers::inv_sqrtpi * exp(-square(a)));
    case F::square:       return backward(formula_square_backward{}, a);
    case F::tanh:         return backward(formula_tanh_backward{}, y);
    case F::sigmoid:      return backward(formula_sigmoid_backward{}, y);
    case F::relu:         return backward(formula_relu_backward{}, y);
    case F::relu_squared: return backward(formula_relu_squared_backward{}, a);
    case F::leaky_relu:   return backward(formula_leaky_relu_backward{}, a);
    case F::elu:          return backward(formula_elu_backward{}, a);
    case F::silu:         return backward(formula_silu_backward{}, a);
    case F::softplus:     return backward(formula_softplus_backward{}, a);
    case F::logsigmoid:   return backward(formula_logsigmoid_backward{}, a);
    case F::gelu:         return backward(formula_gelu_backward{}, a);
    case F::gelu_exact:   return backward(formula_gelu_exact_backward{}, a);
    case F::sign: case F::floor: case F::ceil: case F::round: case F::floor_divide: return 0;
    default: break;
  }
  // clang-format on
  check(gives_truth(formula), "{} has no derivative", formula_name(formula));
  return 0;
}

}  // namespace

Value partial(Program& program, Formula formula, int operand, const Point& point) {
  const auto term = [&](Value value) { return value == no_value ? Term() : Term(program, value); };
  const Term result =
      rule(formula, operand, term(point.grad), term(point.a), term(point.b), term(point.c), term(point.out), point);
  return result.is(0) ? no_value : result.in(program);
}

}  // namespace flashgrad::detail
