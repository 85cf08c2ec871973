// Matmul helpers for ops that write their own backward.
#pragma once

#include "operand.h"

namespace flashgrad::detail {

/// out = alpha a b + beta out, for matrices or batches of them. `out` may be float32 for 16-bit inputs. Records
/// nothing.
void matmul_into(const Tensor& out, const Tensor& a, const Tensor& b, double beta = 0, double alpha = 1);

/// addend + linear(x, weight), in one matmul. `addend` is contiguous, with the result's shape and dtype.
Tensor add_linear(const Tensor& addend, const Tensor& x, const Tensor& weight);

/// Checks linear's arguments, and returns the dtype that they are multiplied in.
DType linear_dtype(const char* op, const Tensor& x, const Tensor& weight, const Tensor& bias);

}  // namespace flashgrad::detail
