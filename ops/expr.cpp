#include "expr.h"

#include "../kernels/check.h"
#include "lowering.h"

namespace flashgrad {
namespace {

using detail::check;
using detail::ExprNode;
using detail::Formula;
using Kind = detail::Instruction::Kind;

/// Lowering, evaluating and destroying an expression all recurse.
constexpr int max_depth = 500;

Expr make(ExprNode node) {
  for (const Expr& operand : node.operands) node.depth = std::max(node.depth, operand.node().depth + 1);
  check(node.depth <= max_depth, "an expression may nest at most {} operations", max_depth);
  return Expr(std::make_shared<const ExprNode>(std::move(node)));
}

Expr apply(Formula formula, std::initializer_list<Expr> operands) {
  return make({.formula = formula, .operands = operands});
}

}  // namespace

Expr::Expr(Number value) : Expr(make({.kind = Kind::number, .number = value})) {}

const ExprNode& Expr::node() const {
  check(node_ != nullptr, "an Expr was used after it was moved from");
  return *node_;
}

Expr detail::placeholder() { return make({.kind = Kind::input}); }

Expr at(const Tensor& table, const std::vector<Expr>& index) {
  check(table.defined(), "at: the tensor is undefined");
  check(std::ssize(index) == table.dim(), "at: a tensor of shape {} takes {} indices, not {}", table.shape(),
        table.dim(), index.size());
  check(table.numel() > 0, "at: a tensor of shape {} has no element to read", table.shape());
  return make({.kind = Kind::read, .operands = index, .tensor = table});
}

Expr operator+(const Expr& a, const Expr& b) { return apply(Formula::add, {a, b}); }
Expr operator-(const Expr& a, const Expr& b) { return apply(Formula::sub, {a, b}); }
Expr operator*(const Expr& a, const Expr& b) { return apply(Formula::mul, {a, b}); }
Expr operator/(const Expr& a, const Expr& b) { return apply(Formula::div, {a, b}); }
Expr floor_divide(const Expr& a, const Expr& b) { return apply(Formula::floor_divide, {a, b}); }
Expr operator%(const Expr& a, const Expr& b) { return apply(Formula::remainder, {a, b}); }
Expr operator==(const Expr& a, const Expr& b) { return apply(Formula::equal, {a, b}); }
Expr operator!=(const Expr& a, const Expr& b) { return apply(Formula::not_equal, {a, b}); }
Expr operator<(const Expr& a, const Expr& b) { return apply(Formula::less, {a, b}); }
Expr operator<=(const Expr& a, const Expr& b) { return apply(Formula::less_equal, {a, b}); }
Expr operator&&(const Expr& a, const Expr& b) { return apply(Formula::logical_and, {a, b}); }
Expr operator||(const Expr& a, const Expr& b) { return apply(Formula::logical_or, {a, b}); }
Expr maximum(const Expr& a, const Expr& b) { return apply(Formula::maximum, {a, b}); }
Expr minimum(const Expr& a, const Expr& b) { return apply(Formula::minimum, {a, b}); }
Expr pow(const Expr& base, const Expr& exponent) { return apply(Formula::pow, {base, exponent}); }

Expr where(const Expr& condition, const Expr& chosen, const Expr& otherwise) {
  return apply(Formula::where, {condition, chosen, otherwise});
}
Expr clamp(const Expr& x, const Expr& min, const Expr& max) {
  const Expr raised = make({.formula = Formula::maximum, .operands = {x, min}, .slot = detail::tie_goes_to_bound});
  return make({.formula = Formula::minimum, .operands = {raised, max}, .slot = detail::tie_goes_to_bound});
}

Expr operator-(const Expr& x) { return apply(Formula::neg, {x}); }
Expr operator!(const Expr& x) { return x == make({.kind = Kind::literal, .number = 0}); }
Expr to_integer(const Expr& x) { return make({.kind = Kind::convert, .operands = {x}}); }
Expr square(const Expr& x) { return x * x; }
Expr logsigmoid(const Expr& x) { return -softplus(-x); }
// Spelt out, so that the derivative shares the sigmoid.
Expr silu(const Expr& x) { return x * sigmoid(x); }

Expr abs(const Expr& x) { return apply(Formula::abs, {x}); }
Expr sign(const Expr& x) { return apply(Formula::sign, {x}); }
Expr sqrt(const Expr& x) { return apply(Formula::sqrt, {x}); }
Expr rsqrt(const Expr& x) { return apply(Formula::rsqrt, {x}); }
Expr exp(const Expr& x) { return apply(Formula::exp, {x}); }
Expr expm1(const Expr& x) { return apply(Formula::expm1, {x}); }
Expr log(const Expr& x) { return apply(Formula::log, {x}); }
Expr log1p(const Expr& x) { return apply(Formula::log1p, {x}); }
Expr sin(const Expr& x) { return apply(Formula::sin, {x}); }
Expr cos(const Expr& x) { return apply(Formula::cos, {x}); }
Expr tanh(const Expr& x) { return apply(Formula::tanh, {x}); }
Expr erf(const Expr& x) { return apply(Formula::erf, {x}); }
Expr floor(const Expr& x) { return apply(Formula::floor, {x}); }
Expr ceil(const Expr& x) { return apply(Formula::ceil, {x}); }
Expr round(const Expr& x) { return apply(Formula::round, {x}); }
Expr relu(const Expr& x) { return apply(Formula::relu, {x}); }
Expr sigmoid(const Expr& x) { return apply(Formula::sigmoid, {x}); }
Expr softplus(const Expr& x) { return apply(Formula::softplus, {x}); }
Expr gelu(const Expr& x) { return apply(Formula::gelu, {x}); }
Expr gelu_exact(const Expr& x) { return 0.5 * x * (1 + erf(x * 0.7071067811865476)); }

}  // namespace flashgrad
