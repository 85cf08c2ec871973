// Numbers from text that a person typed or a file held, and words for a person to type.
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

/// `text` as one word of a shell command.
inline std::string shell_word(const std::string& text) {
  if (!text.empty() && text.find_first_of(" \t\n'\"`$&|;<>()[]{}*?!#~\\") == std::string::npos) return text;
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return word + "'";
}

}  // namespace flashgrad::gpt::detail
