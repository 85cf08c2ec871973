// Ops that overwrite their first argument, and every view of it. They have no gradient, so an operand that requires one
// is an error outside NoGrad. Each returns its first argument.
#pragma once

#include "operand.h"

namespace flashgrad {

/// The tensor that an op overwrites. It cannot be a temporary copy such as x[ids], where the write would be lost.
class Destination : public Tensor {
 public:
  Destination(const Tensor& x) : Tensor(x) {}
  Destination(Tensor&& x);
};

/// Broadcasts, converts and crosses devices as needed.
Tensor copy_(const Destination& to, const Tensor& from);
Tensor fill_(const Destination& x, Number value);
inline Tensor zero_(const Destination& x) { return fill_(x, 0); }
/// x += alpha * other
Tensor add_(const Destination& x, const Operand& other, const Operand& alpha = 1);
Tensor sub_(const Destination& x, const Operand& other);
Tensor mul_(const Destination& x, const Operand& other);
Tensor div_(const Destination& x, const Operand& other);
Tensor lerp_(const Destination& x, const Operand& end, const Operand& weight);

/// `x += y` does not compile. It could mean `x = x + y` or `add_(x, y)`, and either would silently surprise some
/// PyTorch users.
template <class T>
void operator+=(const Tensor&, const T&) {
  static_assert(sizeof(T) == 0, "write x = x + y, or add_(x, y) to change x in place");
}
template <class T>
void operator-=(const Tensor&, const T&) {
  static_assert(sizeof(T) == 0, "write x = x - y, or sub_(x, y) to change x in place");
}
template <class T>
void operator*=(const Tensor&, const T&) {
  static_assert(sizeof(T) == 0, "write x = x * y, or mul_(x, y) to change x in place");
}
template <class T>
void operator/=(const Tensor&, const T&) {
  static_assert(sizeof(T) == 0, "write x = x / y, or div_(x, y) to change x in place");
}

}  // namespace flashgrad
