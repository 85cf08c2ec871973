#include "unary.h"

#include "arithmetic.h"
#include "elementwise.h"

namespace flashgrad {

using namespace detail;

namespace {

Tensor unary(Formula formula, const Tensor& x) { return elementwise(formula_name(formula), {formula}, {x}); }

Tensor rounded(Formula formula, const Tensor& x) { return is_floating(x.dtype()) ? unary(formula, x) : copy_of(x); }

}  // namespace

Tensor abs(const Tensor& x) { return unary(Formula::abs, x); }
Tensor sign(const Tensor& x) { return unary(Formula::sign, x); }
Tensor square(const Tensor& x) { return unary(Formula::square, with_full_range(x)); }
Tensor sqrt(const Tensor& x) { return unary(Formula::sqrt, x); }
Tensor rsqrt(const Tensor& x) { return unary(Formula::rsqrt, x); }
Tensor exp(const Tensor& x) { return unary(Formula::exp, with_full_range(x)); }
Tensor expm1(const Tensor& x) { return unary(Formula::expm1, with_full_range(x)); }
Tensor log(const Tensor& x) { return unary(Formula::log, x); }
Tensor log1p(const Tensor& x) { return unary(Formula::log1p, x); }
Tensor sin(const Tensor& x) { return unary(Formula::sin, x); }
Tensor cos(const Tensor& x) { return unary(Formula::cos, x); }
Tensor tanh(const Tensor& x) { return unary(Formula::tanh, x); }
Tensor erf(const Tensor& x) { return unary(Formula::erf, x); }
Tensor floor(const Tensor& x) { return rounded(Formula::floor, x); }
Tensor ceil(const Tensor& x) { return rounded(Formula::ceil, x); }
Tensor round(const Tensor& x) { return rounded(Formula::round, x); }
Tensor reciprocal(const Tensor& x) {
  FG_OP;
  return 1 / with_full_range(x);
}

Tensor relu(const Tensor& x) { return unary(Formula::relu, x); }
Tensor relu_squared(const Tensor& x) { return unary(Formula::relu_squared, x); }
Tensor sigmoid(const Tensor& x) { return unary(Formula::sigmoid, x); }
Tensor logsigmoid(const Tensor& x) { return unary(Formula::logsigmoid, x); }
Tensor silu(const Tensor& x) { return unary(Formula::silu, x); }
Tensor softplus(const Tensor& x) { return unary(Formula::softplus, x); }
Tensor gelu(const Tensor& x) { return unary(Formula::gelu, x); }
Tensor gelu_exact(const Tensor& x) { return unary(Formula::gelu_exact, x); }
Tensor leaky_relu(const Tensor& x, double negative_slope) {
  return elementwise("leaky_relu", {Formula::leaky_relu}, {x, negative_slope});
}
Tensor elu(const Tensor& x, double alpha) { return elementwise("elu", {Formula::elu}, {x, alpha}); }

}  // namespace flashgrad
