// Turns a formula and its partial derivatives into an op.
#pragma once

#include "support.h"

namespace flashgrad::detail {

/// What a partial derivative is given. Of a, b, c and out, it has only those that it says it uses.
struct Point {
  Tensor grad;
  Operand a, b, c;
  Tensor out;

  const Tensor& x() const { return a.tensor; }
};

enum Uses : unsigned { uses_nothing = 0, uses_a = 1, uses_b = 2, uses_c = 4, uses_out = 8, uses_x = uses_a };

/// An operand's gradient, in the output's shape.
struct Partial {
  unsigned uses = uses_nothing;
  Tensor (*gradient)(const Point&) = nullptr;
  /// The same in one pass, from the gradient, the one tensor that it uses and any number b. It serves unless the
  /// backward pass is itself recorded.
  std::optional<Formula> at_once{};
};
inline constexpr Partial passes_gradient = {uses_nothing, [](const Point& p) { return p.grad; }};

using Operands = std::initializer_list<Operand>;

/// The dtype of an op on these operands, by PyTorch's rules.
DType result_dtype(const char* op, Operands operands);

/// Fills `out`, to whose shape the operands broadcast, computing in `wide(dtype)`.
void run_formula(Formula formula, DType dtype, const Tensor& out, Operands operands);

/// Broadcasts and promotes the operands, applies the formula, and records one partial for each operand.
Tensor elementwise(const char* op, Formula formula, Operands operands, const std::array<Partial, 3>& partials);

/// The same for a formula that gives a truth value.
Tensor predicate(const char* op, Formula formula, const Operand& a, const Operand& b);

/// a * b + c
Tensor multiply_add(const Tensor& a, const Operand& b, const Operand& c);

/// The gradient of an activation's input `x`, from that of its output.
Tensor gelu_backward(const Tensor& grad, const Tensor& x);
Tensor relu_squared_backward(const Tensor& grad, const Tensor& x);

}  // namespace flashgrad::detail
