// Turns a formula into an op.
#pragma once

#include "elementwise_gradient.h"

namespace flashgrad::detail {

using Operands = std::initializer_list<Operand>;

/// The dtype of an op on these operands, by PyTorch's rules.
DType result_dtype(const char* op, Operands operands);

/// Fills `out`, to whose shape the operands broadcast, computing in `wide(dtype)`.
void run_formula(Formula formula, DType dtype, const Tensor& out, Operands operands);

/// Broadcasts and promotes the operands, applies the formula, and records its derivative.
Tensor elementwise(const char* op, Rule rule, Operands operands);

/// The same for a formula that gives a truth value.
Tensor predicate(const char* op, Formula formula, const Operand& a, const Operand& b);

/// a * b + c
Tensor multiply_add(const Tensor& a, const Operand& b, const Operand& c);

}  // namespace flashgrad::detail
