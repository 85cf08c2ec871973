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

/// One dimension, or a list of them. Where an op allows it, none means all.
struct Dims {
  Shape list;

  Dims() = default;
  Dims(int dim) : list{dim} {}
  Dims(std::initializer_list<int64_t> dims) : list(dims) {}
  Dims(const Shape& dims) : list(dims) {}
};

struct ValuesAndIndices {
  Tensor values;
  Tensor indices;
};

}  // namespace flashgrad
