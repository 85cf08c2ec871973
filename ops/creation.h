#pragma once

#include "operand.h"

namespace flashgrad {

struct TensorOptions {
  /// By default float32, or inferred from the values where an op is given some.
  std::optional<DType> dtype;
  Device device = cpu;
  bool requires_grad = false;
};

/// The dtype and device of `x`.
inline TensorOptions like(const Tensor& x) { return {.dtype = x.dtype(), .device = x.device()}; }

/// Uninitialised.
Tensor empty(const Shape& shape, const TensorOptions& options = {});
Tensor zeros(const Shape& shape, const TensorOptions& options = {});
Tensor ones(const Shape& shape, const TensorOptions& options = {});
/// By default, an integer value gives int64, and a bool gives boolean.
Tensor full(const Shape& shape, Number value, const TensorOptions& options = {});
inline Tensor zeros_like(const Tensor& x) { return zeros(x.shape(), like(x)); }
inline Tensor ones_like(const Tensor& x) { return ones(x.shape(), like(x)); }
inline Tensor full_like(const Tensor& x, Number value) { return full(x.shape(), value, like(x)); }
Tensor eye(int64_t size, const TensorOptions& options = {});

/// int64 if every argument is an integer.
Tensor arange(Number end, const TensorOptions& options = {});
Tensor arange(Number start, Number end, Number step = 1, const TensorOptions& options = {});
Tensor linspace(double start, double end, int64_t steps, const TensorOptions& options = {});

namespace detail {
Tensor from_memory(const void* values, DType dtype, int64_t count, const Shape& shape, const TensorOptions& options);
}

/// A copy of row-major values, in their own dtype unless another is asked for. One size of `shape` may be -1.
template <class T, size_t Extent>
Tensor tensor(std::span<T, Extent> values, const Shape& shape = {-1}, const TensorOptions& options = {}) {
  const DType dtype = detail::dtype_of<std::remove_const_t<T>>();
  return detail::from_memory(values.data(), dtype, static_cast<int64_t>(values.size()), shape, options);
}
template <class T>
Tensor tensor(const std::vector<T>& values, const Shape& shape = {-1}, TensorOptions options = {}) {
  if constexpr (std::is_same_v<T, bool>) {
    options.dtype = options.dtype.value_or(boolean);
    return tensor(std::vector<uint8_t>(values.begin(), values.end()), shape, options);
  } else {
    return tensor(std::span(values), shape, options);
  }
}

/// A number, or braces of them to any depth, as in {{1, 2}, {3, 4}}.
struct Literal {
  template <detail::Scalar T>
  Literal(T value) : values{Number(value)} {}
  template <detail::Scalar T>
  Literal(std::initializer_list<T> row) : values(row.begin(), row.end()), shape{std::ssize(row)} {}
  Literal(std::initializer_list<Literal> rows);
  template <std::same_as<Tensor> T>
  Literal(const T& /*tensor*/) {
    static_assert(sizeof(T) == 0, "tensor takes numbers; to join tensors, write stack({a, b}), and to copy one, clone");
  }

  std::vector<Number> values;
  Shape shape;
};

/// As in PyTorch, floats become float32, integers int64 and bools boolean.
Tensor tensor(const Literal& values, const Shape& shape, const TensorOptions& options = {});
/// The same, with the literal's own shape. It is a template so that the overload above wins where both fit, as with {}.
template <int = 0>
Tensor tensor(const Literal& values, const TensorOptions& options = {}) {
  return tensor(values, values.shape, options);
}

}  // namespace flashgrad
