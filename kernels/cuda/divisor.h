// A GPU has no instruction that divides integers. Division by a number that the host knows becomes a multiplication and
// a shift (Granlund and Montgomery, 1994).
#pragma once

#include <bit>

#include "../portable/scalar.h"

namespace flashgrad::detail::cuda {

/// The right operand of / and %, which are exact for every int64_t that is not negative.
class Divisor {
 public:
  Divisor() = default;
  /// 0, the size of a dimension that no thread visits, is allowed.
  explicit Divisor(int64_t value) : value_(value) {
    if (value == 0) return;
    shift_ = static_cast<int>(std::bit_width(static_cast<uint64_t>(value - 1)));
    reciprocal_ = static_cast<uint64_t>(((Product{1} << (63 + shift_)) + value - 1) / value);
  }

  FG_PORTABLE int64_t value() const { return value_; }
  friend FG_PORTABLE int64_t operator/(int64_t n, const Divisor& by) {
    const auto high = static_cast<uint64_t>(Product{2 * static_cast<uint64_t>(n)} * by.reciprocal_ >> 64);
    return static_cast<int64_t>(high >> by.shift_);
  }
  friend FG_PORTABLE int64_t operator%(int64_t n, const Divisor& by) { return n - n / by * by.value_; }

 private:
  using Product = __uint128_t;

  int64_t value_ = 0;
  uint64_t reciprocal_ = 0;  ///< 2^(63 + shift) / value, rounded up
  int shift_ = 0;
};

}  // namespace flashgrad::detail::cuda
