#include "phrasing.h"

#include <fmt/format.h>

#include <cmath>

#include "utf8.h"

namespace flashgrad::gpt::detail {

std::string harmless(std::string_view text) {
  std::u32string characters = from_utf8(text);
  for (char32_t& c : characters) {
    const bool is_direction = (c >= 0x202A && c <= 0x202E) || (c >= 0x2066 && c <= 0x2069);
    if (c < 0x20 && c != '\n' && c != '\t') c += 0x2400;  // the control character's picture
    if ((c >= 0x7F && c < 0xA0) || is_direction) c = replacement_character;
  }
  return to_utf8(characters);
}

std::string shell_word(const std::string& text) {
  if (!text.empty() && text.find_first_of(" \t\n'\"`$&|;<>()[]{}*?!#~\\") == std::string::npos) return text;
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return word + "'";
}

std::string with_commas(int64_t number) {
  std::string digits = std::to_string(number);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  return digits;
}

std::string short_number(double value) {
  const double size = std::abs(value);
  if (size >= 999.5e6) return fmt::format("{:.3g}B", value / 1e9);
  if (size >= 999.5e3) return fmt::format("{:.3g}M", value / 1e6);
  return size >= 999.5 ? fmt::format("{:.3g}k", value / 1e3) : fmt::format("{:.3g}", value);
}

std::string short_duration(double seconds) {
  if (seconds < 59.95) return fmt::format("{:.1f} s", seconds);
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{} min {:02} s", whole / 60, whole % 60);
  return fmt::format("{} h {:02} min", whole / 3600, whole / 60 % 60);
}

}  // namespace flashgrad::gpt::detail
