#include "arithmetic.h"

#include <cmath>

#include "creation.h"
#include "elementwise.h"
#include "unary.h"

namespace flashgrad {

using namespace detail;

namespace {

void check_not_bool(const char* op, Operands operands) {
  check(result_dtype(op, operands) != boolean, "{}: is not defined on bool; use the logical ops", op);
}

void check_divisor(const char* op, const Operand& a, const Operand& b) {
  check(!b.number || b.number->as<double>() != 0 || is_floating(result_dtype(op, {a, b})),
        "{}: integer division by zero", op);
}

}  // namespace

Tensor add(const Operand& a, const Operand& b) { return elementwise("add", {Formula::add}, {a, b}); }

Tensor sub(const Operand& a, const Operand& b) {
  check_not_bool("sub", {a, b});
  return elementwise("sub", {Formula::sub}, {a, b});
}

Tensor mul(const Operand& a, const Operand& b) { return elementwise("mul", {Formula::mul}, {a, b}); }

Tensor detail::multiply_add(const Tensor& a, const Operand& b, const Operand& c) {
  return elementwise("multiply_add", {Formula::multiply_add}, {a, b, c});
}

Tensor div(const Operand& a, const Operand& b) { return elementwise("div", {Formula::div}, {a, b}); }

Tensor neg(const Tensor& x) {
  check_not_bool("neg", {x});
  return elementwise("neg", {Formula::neg}, {x});
}

Tensor pow(const Operand& base, const Operand& exponent) {
  const bool integers = !is_floating(result_dtype("pow", {base, exponent}));
  if (exponent.number) {
    const auto power = exponent.number->as<double>();
    check(!integers || power >= 0, "pow: integers cannot be raised to the negative integer {}", power);
    if (!base.number && power == 2 && (integers || is_floating(base.tensor.dtype()))) return square(base.tensor);
  }
  const auto widened = [](const Operand& side) { return side.number ? side : Operand(with_full_range(side.tensor)); };
  return elementwise("pow", {Formula::pow}, {widened(base), widened(exponent)});
}

Tensor floor_divide(const Operand& a, const Operand& b) {
  check_divisor("floor_divide", a, b);
  return elementwise("floor_divide", {Formula::floor_divide}, {a, b});
}

Tensor remainder(const Operand& a, const Operand& b) {
  check_divisor("remainder", a, b);
  return elementwise("remainder", {Formula::remainder}, {a, b});
}

Tensor maximum(const Operand& a, const Operand& b) { return elementwise("maximum", {Formula::maximum}, {a, b}); }

Tensor minimum(const Operand& a, const Operand& b) { return elementwise("minimum", {Formula::minimum}, {a, b}); }

Tensor clamp(const Tensor& x, std::optional<Number> min, std::optional<Number> max) {
  FG_OP;
  check(min || max, "clamp: needs a lower bound, an upper bound or both");
  const Tensor raised =
      min ? elementwise("clamp", {.formula = Formula::maximum, .tie_goes_to_bound = true}, {x, *min}) : x;
  return max ? elementwise("clamp", {.formula = Formula::minimum, .tie_goes_to_bound = true}, {raised, *max}) : raised;
}

Tensor lerp(const Tensor& start, const Operand& end, const Operand& weight) {
  return elementwise("lerp", {Formula::lerp}, {start, end, weight});
}

Tensor where(const Tensor& condition, const Operand& chosen, const Operand& otherwise) {
  check(condition.dtype() == boolean, "where: the condition must be bool, not {}", condition.dtype());
  return elementwise("where", {Formula::where}, {condition, chosen, otherwise});
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, Number value) {
  FG_OP;
  check(mask.dtype() == boolean, "masked_fill: the mask must be bool, not {}", mask.dtype());
  check_same_device("masked_fill", {x, mask});
  broadcast_shapes("masked_fill", x.shape(), mask.shape());
  if (is_floating(x.dtype())) return where(mask, value, x);
  check_holds("masked_fill", x.dtype(), value);
  return where(mask, full({}, value, like(x)), x);
}

Tensor eq(const Operand& a, const Operand& b) { return predicate("eq", Formula::equal, a, b); }
Tensor ne(const Operand& a, const Operand& b) { return predicate("ne", Formula::not_equal, a, b); }
Tensor lt(const Operand& a, const Operand& b) { return predicate("comparison", Formula::less, a, b); }
Tensor le(const Operand& a, const Operand& b) { return predicate("comparison", Formula::less_equal, a, b); }
Tensor logical_and(const Operand& a, const Operand& b) { return predicate("logical_and", Formula::logical_and, a, b); }
Tensor logical_or(const Operand& a, const Operand& b) { return predicate("logical_or", Formula::logical_or, a, b); }
Tensor logical_not(const Tensor& x) { return predicate("logical_not", Formula::equal, x, 0); }
Tensor isnan(const Tensor& x) { return predicate("isnan", Formula::not_equal, x, x); }

Tensor isfinite(const Tensor& x) {
  FG_OP;
  const NoGrad no_grad;
  return abs(x) < INFINITY;
}

Tensor operator&(const Tensor& a, const Tensor& b) {
  check(a.dtype() == boolean && b.dtype() == boolean, "&: needs bools, not {} and {}", a.dtype(), b.dtype());
  return a && b;
}
Tensor operator|(const Tensor& a, const Tensor& b) {
  check(a.dtype() == boolean && b.dtype() == boolean, "|: needs bools, not {} and {}", a.dtype(), b.dtype());
  return a || b;
}
Tensor operator~(const Tensor& x) {
  check(x.dtype() == boolean, "~: needs bools, not {}", x.dtype());
  return !x;
}

}  // namespace flashgrad
