// Argument types that several families of ops share.
#pragma once

#include <optional>

#include "../autograd/function.h"
#include "../kernels/number.h"

namespace flashgrad {

/// A tensor or a plain number.
struct Operand {
  Tensor tensor;
  std::optional<Number> number;

  Operand(Tensor value) : tensor(std::move(value)) {}
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  Operand(T value) : number(value) {}
  Operand(Number value) : number(value) {}
};

struct ValuesAndIndices {
  Tensor values;
  Tensor indices;
};
std::ostream& operator<<(std::ostream& out, const ValuesAndIndices& result);

}  // namespace flashgrad
