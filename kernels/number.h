#pragma once

#include <cstdint>
#include <type_traits>

#include "dtype.h"

namespace flashgrad {

/// A C++ number that remembers whether it was a bool, an integer or a float, so that integers stay exact.
class Number {
 public:
  Number() = default;
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  Number(T value) : real_(static_cast<double>(value)) {
    if constexpr (std::is_integral_v<T>) {
      integer_ = static_cast<int64_t>(value);
      dtype_ = std::is_same_v<T, bool> ? boolean : int64;
    }
  }

  /// boolean, int64 or float64.
  DType dtype() const { return dtype_; }
  template <class T>
  T as() const {
    return dtype_ == float64 ? static_cast<T>(real_) : static_cast<T>(integer_);
  }

 private:
  double real_ = 0;
  int64_t integer_ = 0;
  DType dtype_ = float64;
};

}  // namespace flashgrad
