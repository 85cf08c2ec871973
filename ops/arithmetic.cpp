#include "arithmetic.h"

#include <cmath>

#include "creation.h"
#include "elementwise.h"
#include "unary.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

constexpr Partial negates_gradient = {uses_nothing, [](const Point& p) { return -p.grad; }};
constexpr Partial times_a = {uses_a, [](const Point& p) { return p.grad * p.a; }};
constexpr Partial times_b = {uses_b, [](const Point& p) { return p.grad * p.b; }};
constexpr Partial zero_gradient = {uses_nothing, [](const Point& p) { return zeros_like(p.grad); }};

void check_not_bool(const char* op, Operands operands) {
  check(result_dtype(op, operands) != boolean, "{}: is not defined on bool; use the logical ops", op);
}

void check_divisor(const char* op, const Operand& a, const Operand& b) {
  check(!b.number || b.number->as<double>() != 0 || is_floating(result_dtype(op, {a, b})),
        "{}: integer division by zero", op);
}

/// A tie gives each side half.
Tensor gradient_if_larger(const Tensor& grad, const Operand& own, const Operand& other) {
  return where(own < other, 0, where(own == other, grad / 2, grad));
}

Tensor pow_by_base(const Point& p) {
  if (!p.b.number) return p.grad * where(p.b == 0, 0, p.b * pow(p.a, to(p.b.tensor, wide(p.grad.dtype())) - 1));
  const auto exponent = p.b.number->as<double>();
  if (exponent == 0) return zeros_like(p.grad);
  // The slope may be past float16's range where the gradient is not.
  return p.grad * (exponent * pow(p.x().dtype() == float16 ? to(p.x(), float32) : p.x(), exponent - 1));
}

Tensor pow_by_exponent(const Point& p) {
  const Tensor base = p.a.number ? full({}, *p.a.number, like(p.out)) : to(p.a.tensor, p.out.dtype());
  return p.grad * (p.out * log(where(base == 0 && p.b >= 0, 1, base)));
}

}  // namespace

Tensor add(const Operand& a, const Operand& b) {
  return elementwise("add", Formula::add, {a, b}, {passes_gradient, passes_gradient});
}

Tensor sub(const Operand& a, const Operand& b) {
  check_not_bool("sub", {a, b});
  return elementwise("sub", Formula::sub, {a, b}, {passes_gradient, negates_gradient});
}

Tensor mul(const Operand& a, const Operand& b) { return elementwise("mul", Formula::mul, {a, b}, {times_b, times_a}); }

Tensor detail::multiply_add(const Tensor& a, const Operand& b, const Operand& c) {
  return elementwise("multiply_add", Formula::multiply_add, {a, b, c}, {times_b, times_a, passes_gradient});
}

Tensor div(const Operand& a, const Operand& b) {
  const Partial by_a = {uses_b, [](const Point& p) { return p.grad / p.b; }};
  const Partial by_b = {uses_b | uses_out, [](const Point& p) { return -p.grad * (p.out / p.b); }};
  return elementwise("div", Formula::div, {a, b}, {by_a, by_b});
}

Tensor neg(const Tensor& x) {
  check_not_bool("neg", {x});
  return elementwise("neg", Formula::neg, {x}, {negates_gradient});
}

Tensor pow(const Operand& base, const Operand& exponent) {
  const bool integers = !is_floating(result_dtype("pow", {base, exponent}));
  if (exponent.number) {
    const auto power = exponent.number->as<double>();
    check(!integers || power >= 0, "pow: integers cannot be raised to the negative integer {}", power);
    if (!base.number && power == 2 && (integers || is_floating(base.tensor.dtype()))) return square(base.tensor);
  }
  const auto widened = [](const Operand& side) { return side.number ? side : Operand(with_full_range(side.tensor)); };
  return elementwise("pow", Formula::pow, {widened(base), widened(exponent)},
                     {Partial{uses_a | uses_b, pow_by_base}, Partial{uses_a | uses_b | uses_out, pow_by_exponent}});
}

Tensor floor_divide(const Operand& a, const Operand& b) {
  check_divisor("floor_divide", a, b);
  return elementwise("floor_divide", Formula::floor_divide, {a, b}, {zero_gradient, zero_gradient});
}

Tensor remainder(const Operand& a, const Operand& b) {
  check_divisor("remainder", a, b);
  const Partial by_b = {uses_a | uses_b, [](const Point& p) { return -p.grad * floor_divide(p.a, p.b); }};
  return elementwise("remainder", Formula::remainder, {a, b}, {passes_gradient, by_b});
}

Tensor maximum(const Operand& a, const Operand& b) {
  const Partial by_a = {uses_a | uses_b, [](const Point& p) { return gradient_if_larger(p.grad, p.a, p.b); }};
  const Partial by_b = {uses_a | uses_b, [](const Point& p) { return gradient_if_larger(p.grad, p.b, p.a); }};
  return elementwise("maximum", Formula::maximum, {a, b}, {by_a, by_b});
}

Tensor minimum(const Operand& a, const Operand& b) {
  const Partial by_a = {uses_a | uses_b, [](const Point& p) { return gradient_if_larger(p.grad, p.b, p.a); }};
  const Partial by_b = {uses_a | uses_b, [](const Point& p) { return gradient_if_larger(p.grad, p.a, p.b); }};
  return elementwise("minimum", Formula::minimum, {a, b}, {by_a, by_b});
}

Tensor clamp(const Tensor& x, std::optional<Number> min, std::optional<Number> max) {
  FG_OP;
  check(min || max, "clamp: needs a lower bound, an upper bound or both");
  const Partial above = {uses_x, [](const Point& p) { return where(p.a > p.b, p.grad, 0); }};
  const Partial below = {uses_x, [](const Point& p) { return where(p.a < p.b, p.grad, 0); }};
  const Tensor raised = min ? elementwise("clamp", Formula::maximum, {x, *min}, {above}) : x;
  return max ? elementwise("clamp", Formula::minimum, {raised, *max}, {below}) : raised;
}

Tensor lerp(const Tensor& start, const Operand& end, const Operand& weight) {
  const Partial by_start = {uses_c, [](const Point& p) { return p.grad - p.grad * p.c; }};
  const Partial by_end = {uses_c, [](const Point& p) { return p.grad * p.c; }};
  const Partial by_weight = {uses_a | uses_b, [](const Point& p) { return p.grad * (p.b - p.a); }};
  return elementwise("lerp", Formula::lerp, {start, end, weight}, {by_start, by_end, by_weight});
}

Tensor where(const Tensor& condition, const Operand& chosen, const Operand& otherwise) {
  check(condition.dtype() == boolean, "where: the condition must be bool, not {}", condition.dtype());
  const Partial by_chosen = {uses_a, [](const Point& p) { return where(p.x(), p.grad, 0); }};
  const Partial by_otherwise = {uses_a, [](const Point& p) { return where(p.x(), 0, p.grad); }};
  return elementwise("where", Formula::where, {condition, chosen, otherwise}, {Partial{}, by_chosen, by_otherwise});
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

}  // namespace flashgrad
