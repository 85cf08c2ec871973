// Numbers from text that a person typed or a file held.
#pragma once

#include <flashgrad/kernels/error.h>

#include <charconv>
#include <string>
#include <type_traits>

namespace flashgrad::gpt::detail {

/// All of `text` as a T. The error calls it `what`.
template <class T>
T parse_number(const std::string& text, const std::string& what) {
  T value{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || stop != end) {
    throw Error(what + (std::is_integral_v<T> ? " must be a whole number" : " must be a number") + ", not \"" + text +
                "\"");
  }
  return value;
}

}  // namespace flashgrad::gpt::detail
