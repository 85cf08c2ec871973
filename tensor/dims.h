// Argument types for an op's dimensions. With plain ints and bools, `mean(x, true)` and `min(x, 0.5)` would compile,
// and each would silently treat its argument as a dimension.
#pragma once

#include <type_traits>

#include "../kernels/shape.h"

namespace flashgrad {

namespace detail {
template <class T>
concept Scalar = std::is_arithmetic_v<T> ||(std::is_enum_v<T>&& std::is_convertible_v<T, int64_t>);
template <class T>
inline constexpr bool is_integer = !std::is_floating_point_v<T> && !std::is_same_v<T, bool>;
}  // namespace detail

/// One dimension. A negative one counts from the end.
class Dim {
 public:
  template <detail::Scalar T>
  Dim(T dim) : dim_(static_cast<int>(dim)) {
    static_assert(!std::is_same_v<T, bool>, "a dimension comes before this flag, as in sort(x, -1, true)");
    static_assert(!std::is_floating_point_v<T>, "this is a dimension; to bound values, use clamp, minimum or maximum");
  }
  operator int() const { return dim_; }

 private:
  int dim_;
};

/// One dimension, or a list of them. Where the argument is optional, an empty list means all dimensions.
struct Dims {
  Shape list;

  Dims() = default;
  Dims(Dim dim) : list{dim} {}
  Dims(const Shape& dims) : list(dims) {}
  // Not an initializer list, which GCC would also make from {.keepdim = true}.
  template <detail::Scalar... T>
  Dims(T... dims) : list{static_cast<int64_t>(dims)...} {
    static_assert((detail::is_integer<T> && ...), "dimensions are integers, and come first: sum(x, {0, 1}, true)");
  }
};

/// Whether a reduction keeps its dimensions, with a size of 1.
class KeepDim {
 public:
  template <detail::Scalar T>
  KeepDim(T keep) : keep_(static_cast<bool>(keep)) {
    static_assert(std::is_same_v<T, bool>, "this is keepdim: write sum(x, {0, 1}), or vector_norm(x, order, dims)");
  }
  operator bool() const { return keep_; }

 private:
  bool keep_;
};

}  // namespace flashgrad
