// Ops that overwrite their first argument, and every view of it. They have no gradient, so an operand that requires one
// is an error outside NoGrad. Each returns its first argument.
#pragma once

#include "operand.h"

namespace flashgrad {

/// Broadcasts, converts and crosses devices as needed.
Tensor copy_(const Tensor& to, const Tensor& from);
Tensor fill_(const Tensor& x, Number value);
inline Tensor zero_(const Tensor& x) { return fill_(x, 0); }
/// x += alpha * other
Tensor add_(const Tensor& x, const Operand& other, const Operand& alpha = 1);
Tensor sub_(const Tensor& x, const Operand& other);
Tensor mul_(const Tensor& x, const Operand& other);
Tensor div_(const Tensor& x, const Operand& other);
Tensor lerp_(const Tensor& x, const Operand& end, const Operand& weight);

}  // namespace flashgrad
