#include "unary.h"

#include <numbers>

#include "arithmetic.h"
#include "creation.h"
#include "elementwise.h"
#include "fuse.h"

namespace flashgrad {

using namespace detail;

namespace {

Tensor unary(Formula formula, const Tensor& x, unsigned uses, Tensor (*gradient)(const Point&),
             std::optional<Formula> at_once = {}) {
  return elementwise(formula_name(formula), formula, {x}, {Partial{uses, gradient, at_once}});
}

Tensor flat(const Point& p) { return zeros_like(p.grad); }

Tensor rounded(Formula formula, const Tensor& x) {
  return is_floating(x.dtype()) ? unary(formula, x, uses_nothing, flat) : copy_of(x);
}

Tensor gelu_second_derivative(const Tensor& x) {
  using math::gelu_cubic;
  using math::gelu_linear;
  const Tensor gate = sigmoid(x * (gelu_linear + gelu_cubic * square(x)));
  const Tensor slope = gelu_linear + 3 * gelu_cubic * square(x);
  return gate * (1 - gate) * (2 * slope + x * ((1 - 2 * gate) * square(slope) + 6 * gelu_cubic * x));
}

}  // namespace

Tensor detail::gelu_backward(const Tensor& grad, const Tensor& x) {
  const Partial by_grad = {uses_b, [](const Point& p) { return gelu_backward(p.grad, p.b.tensor); }};
  const Partial by_x = {uses_a | uses_b,
                        [](const Point& p) { return p.grad * p.a * gelu_second_derivative(p.b.tensor); }};
  return elementwise("gelu_backward", Formula::gelu_backward, {grad, x}, {by_grad, by_x});
}

Tensor detail::relu_squared_backward(const Tensor& grad, const Tensor& x) {
  const Partial by_grad = {uses_b, [](const Point& p) { return relu_squared_backward(p.grad, p.b.tensor); }};
  const Partial by_x = {uses_a | uses_b, [](const Point& p) { return where(p.b > 0, 2 * p.grad * p.a, 0); }};
  return elementwise("relu_squared_backward", Formula::relu_squared_backward, {grad, x}, {by_grad, by_x});
}

Tensor abs(const Tensor& x) {
  return unary(Formula::abs, x, uses_x, [](const Point& p) { return p.grad * sign(p.x()); });
}
Tensor sign(const Tensor& x) { return unary(Formula::sign, x, uses_nothing, flat); }
Tensor square(const Tensor& x) {
  return unary(
      Formula::square, with_full_range(x), uses_x, [](const Point& p) { return 2 * p.grad * p.x(); },
      Formula::square_backward);
}
Tensor reciprocal(const Tensor& x) {
  FG_OP;
  return 1 / with_full_range(x);
}
Tensor sqrt(const Tensor& x) {
  return unary(Formula::sqrt, x, uses_out, [](const Point& p) { return p.grad / (2 * p.out); });
}
Tensor rsqrt(const Tensor& x) {
  return unary(Formula::rsqrt, x, uses_out, [](const Point& p) { return p.grad * (-0.5 * p.out * square(p.out)); });
}
Tensor exp(const Tensor& x) {
  return unary(Formula::exp, with_full_range(x), uses_out, [](const Point& p) { return p.grad * p.out; });
}
Tensor expm1(const Tensor& x) {
  return unary(Formula::expm1, with_full_range(x), uses_out, [](const Point& p) { return p.grad * (p.out + 1); });
}
Tensor log(const Tensor& x) {
  return unary(Formula::log, x, uses_x, [](const Point& p) { return p.grad / p.x(); });
}
Tensor log1p(const Tensor& x) {
  return unary(Formula::log1p, x, uses_x, [](const Point& p) { return p.grad / (p.x() + 1); });
}
Tensor sin(const Tensor& x) {
  return unary(Formula::sin, x, uses_x, [](const Point& p) { return p.grad * cos(p.x()); });
}
Tensor cos(const Tensor& x) {
  return unary(Formula::cos, x, uses_x, [](const Point& p) { return -p.grad * sin(p.x()); });
}
Tensor tanh(const Tensor& x) {
  return unary(
      Formula::tanh, x, uses_out, [](const Point& p) { return p.grad * (1 - square(p.out)); }, Formula::tanh_backward);
}
Tensor erf(const Tensor& x) {
  return unary(Formula::erf, x, uses_x,
               [](const Point& p) { return p.grad * (2 * std::numbers::inv_sqrtpi * exp(-square(p.x()))); });
}
Tensor floor(const Tensor& x) { return rounded(Formula::floor, x); }
Tensor ceil(const Tensor& x) { return rounded(Formula::ceil, x); }
Tensor round(const Tensor& x) { return rounded(Formula::round, x); }

Tensor relu(const Tensor& x) {
  return unary(
      Formula::relu, x, uses_out, [](const Point& p) { return where(p.out <= 0, 0, p.grad); }, Formula::relu_backward);
}
Tensor relu_squared(const Tensor& x) {
  return unary(Formula::relu_squared, x, uses_x, [](const Point& p) { return relu_squared_backward(p.grad, p.x()); });
}
Tensor leaky_relu(const Tensor& x, double negative_slope) {
  const Partial by_x = {uses_x, [](const Point& p) { return where(p.a > 0, p.grad, p.grad * p.b); },
                        Formula::leaky_relu_backward};
  return elementwise("leaky_relu", Formula::leaky_relu, {x, negative_slope}, {by_x});
}
Tensor elu(const Tensor& x, double alpha) {
  // The branch that is not taken must not overflow, which would poison the next gradient.
  const Partial by_x = {uses_x,
                        [](const Point& p) { return where(p.a > 0, p.grad, p.grad * p.b * exp(clamp(p.x(), {}, 1))); },
                        Formula::elu_backward};
  return elementwise("elu", Formula::elu, {x, alpha}, {by_x});
}
Tensor sigmoid(const Tensor& x) {
  return unary(
      Formula::sigmoid, x, uses_out, [](const Point& p) { return p.grad * (p.out * (1 - p.out)); },
      Formula::sigmoid_backward);
}
Tensor logsigmoid(const Tensor& x) {
  return unary(
      Formula::logsigmoid, x, uses_x, [](const Point& p) { return p.grad * sigmoid(-p.x()); },
      Formula::logsigmoid_backward);
}
Tensor silu(const Tensor& x) {
  return unary(
      Formula::silu, x, uses_x,
      [](const Point& p) {
        const Tensor gate = sigmoid(p.x());
        return p.grad * (gate * (1 + p.x() * (1 - gate)));
      },
      Formula::silu_backward);
}
Tensor softplus(const Tensor& x) {
  return unary(
      Formula::softplus, x, uses_x, [](const Point& p) { return p.grad * sigmoid(p.x()); }, Formula::softplus_backward);
}
Tensor gelu(const Tensor& x) {
  return unary(Formula::gelu, x, uses_x, [](const Point& p) { return gelu_backward(p.grad, p.x()); });
}
Tensor gelu_exact(const Tensor& x) {
  FG_OP;
  const Expr value = placeholder();
  return run_fused("gelu_exact", gelu_exact(value), {value}, {x});
}

}  // namespace flashgrad
