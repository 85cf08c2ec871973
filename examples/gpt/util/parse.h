// Numbers from text that a person typed or a file held.
#pragma once

#include <flashgrad/kernels/error.h>

#include <charconv>
#include <string>
#include <type_traits>

namespace flashgrad::gpt::detail {

/// All of `text` as a T. The error calls it `what`.
template <class T>
T parse_number(const std::string& text, const std::string& what, [[maybe_unused]] int base = 10) {
  T value{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = [&] {
    const char* start = text.data() + (text.starts_with('+') ? 1 : 0);
    if constexpr (std::is_integral_v<T>) {
      return std::from_chars(start, end, value, base);
    } else {
      return std::from_chars(start, end, value);
    }
  }();
  if (error != std::errc() || stop != end) {
    throw Error(what + (std::is_integral_v<T> ? " must be a whole number" : " must be a number") + ", not \"" + text +
                "\"");
  }
  return value;
}

}  // namespace flashgrad::gpt::detail
