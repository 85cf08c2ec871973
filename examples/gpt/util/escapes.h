// Line ends and tabs in the value of a flag.
#pragma once

#include <string>
#include <string_view>

namespace flashgrad::gpt::detail {

/// Reads \n, \r, \t and \\ as C does. Any other backslash stays, as in \end.
inline std::string unescaped(std::string_view text) {
  constexpr std::string_view letters = "nrt\\";
  constexpr std::string_view meanings = "\n\r\t\\";
  std::string result;
  for (size_t at = 0; at < text.size(); ++at) {
    const size_t escape = text[at] == '\\' && at + 1 < text.size() ? letters.find(text[at + 1]) : letters.npos;
    result += escape == letters.npos ? text[at] : meanings[escape];
    if (escape != letters.npos) ++at;
  }
  return result;
}

}  // namespace flashgrad::gpt::detail
