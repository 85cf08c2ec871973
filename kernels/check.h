// Error reporting for the library's own sources.
#pragma once

#include <fmt/format.h>

#include <string>

#include "device.h"
#include "dtype.h"
#include "error.h"
#include "shape.h"

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "flashgrad's own sources give wrong numbers under -ffast-math; cmake/Targets.cmake turns it off for them"
#endif

namespace flashgrad::detail {

template <class T>
const T& printable(const T& value) {
  return value;
}
inline std::string printable(const Shape& shape) { return to_string(shape); }
inline std::string printable(const DType& dtype) { return name(dtype); }
inline std::string printable(const Device& device) { return name(device); }

/// fmt::format that also prints shapes, dtypes and devices.
template <class... Values>
std::string message(const char* pattern, const Values&... values) {
  const auto format = [&](const auto&... printed) { return fmt::vformat(pattern, fmt::make_format_args(printed...)); };
  return format(printable(values)...);
}

template <class... Values>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const char* pattern, const Values&... values) {
  throw Error(message(pattern, values...));
}

template <class... Values>
void check(bool holds, const char* pattern, const Values&... values) {
  if (!holds) fail(pattern, values...);
}

/// As in "1.5 GiB".
std::string format_bytes(int64_t bytes);

}  // namespace flashgrad::detail
