// What goes between the brackets of x[...]. The rules are PyTorch's: integers, ranges and new axes give a view, and an
// index tensor or a mask gives a copy. Several indices go in braces, as in x[{0, range(2)}].
//
// x[ids] is a plain tensor that remembers its source, not a proxy, so `auto` and `?:` work on it. `x[ids][0] = y` and
// `add_(x[ids], y)` would write to a temporary copy, so they throw.
#pragma once

#include "views.h"

namespace flashgrad {

/// Python's None: a new dimension of size 1, or an open end of a range.
inline constexpr struct None {
} none;
/// Python's `...`: all the dimensions that the other indices leave.
inline constexpr struct Ellipsis {
} ellipsis;

struct Range {
  /// An integer, or `none`.
  struct End {
    End(None) {}
    template <detail::Scalar T>
    End(T at) : index(static_cast<int64_t>(at)) {
      static_assert(detail::is_integer<T>, "a range ends at an integer, or at none");
    }
    std::optional<int64_t> index;
  };
  End start;
  End stop;
  int64_t step;
};

/// Python's `:stop`, and with no argument `:`.
inline Range range(Range::End stop = none) { return {none, stop, 1}; }
/// Python's `start:stop:step`, for a positive step.
inline Range range(Range::End start, Range::End stop, int64_t step = 1) { return {start, stop, step}; }

/// One of the comma-separated indices.
struct Index {
  enum class Kind : unsigned char { integer, range, new_axis, ellipsis, tensor };

  template <detail::Scalar T>
  Index(T at) : kind(Kind::integer), integer(static_cast<int64_t>(at)) {
    static_assert(detail::is_integer<T>, "an index is an integer, a range, none, ellipsis or a tensor");
  }
  Index(const Range& part) : kind(Kind::range), range(part) {}
  Index(None) : kind(Kind::new_axis) {}
  Index(Ellipsis) : kind(Kind::ellipsis) {}
  /// Integers of any dtype, on the CPU or on x's device, or a mask of bools. A negative index counts from the end.
  /// Unlike in PyTorch, uint8 holds indices, not a mask. A mask waits for a GPU, so in a CapturedStep use `where` or
  /// `masked_fill`.
  Index(Tensor chosen) : kind(Kind::tensor), tensor(std::move(chosen)) {}
  /// A list of indices, so that x[{{0, 2}}] is Python's x[[0, 2]].
  Index(const std::vector<int64_t>& list);
  Index(std::initializer_list<int64_t> list) : Index(std::vector<int64_t>(list)) {}

  Kind kind;
  int64_t integer = 0;
  Range range = flashgrad::range();
  Tensor tensor;
};

class Indices {
 public:
  template <std::convertible_to<Index> T>
  Indices(const T& only) : list{Index(only)} {}
  Indices(std::initializer_list<Index> all) : list(all) {}
  Indices(std::vector<Index> all) : list(std::move(all)) {}

  std::vector<Index> list;
};

}  // namespace flashgrad
