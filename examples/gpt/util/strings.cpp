#include "strings.h"
#include <fmt/format.h>
#include <algorithm>
#include <cmath>

namespace flashgrad::gpt::detail {

Utf8Step next_utf8(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return {Utf8Step::valid, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {Utf8Step::invalid, 1};

  const int length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  char32_t character = lead & (0x7FU >> length);
  // The second byte's range rules out overlong forms, surrogates and whatever lies beyond U+10FFFF.
  unsigned low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (int i = 1; i < length; ++i) {
    if (static_cast<size_t>(i) == bytes.size()) return {Utf8Step::unfinished, i};
    const auto byte = static_cast<unsigned char>(bytes[i]);
    if (byte < low || byte > high) return {Utf8Step::invalid, i};
    character = character << 6 | (byte & 0x3FU);
    low = 0x80;
    high = 0xBF;
  }
  return {Utf8Step::valid, length, character};
}

void append_utf8(std::string& text, char32_t character) {
  constexpr unsigned leads[] = {0, 0xC0, 0xE0, 0xF0};
  int following = character < 0x80 ? 0 : character < 0x800 ? 1 : character < 0x10000 ? 2 : 3;
  text += static_cast<char>(leads[following] | character >> (6 * following));
  while (following-- > 0) text += static_cast<char>(0x80 | (character >> (6 * following) & 0x3F));
}

std::string to_utf8(std::u32string_view characters) {
  std::string text;
  for (const char32_t character : characters) append_utf8(text, character);
  return text;
}

std::u32string from_utf8(std::string_view bytes) {
  std::u32string characters;
  while (!bytes.empty()) {
    const Utf8Step step = next_utf8(bytes);
    characters += step.character;
    bytes.remove_prefix(step.length);
  }
  return characters;
}

size_t valid_utf8_prefix(std::string_view bytes) {
  size_t length = 0;
  while (length < bytes.size()) {
    const Utf8Step step = next_utf8(bytes.substr(length));
    if (step.status != Utf8Step::valid) break;
    length += step.length;
  }
  return length;
}

size_t unfinished_utf8(std::string_view bytes) {
  for (size_t count = 1; count <= std::min<size_t>(3, bytes.size()); ++count) {
    if (next_utf8(bytes.substr(bytes.size() - count)).status == Utf8Step::unfinished) return count;
  }
  return 0;
}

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
