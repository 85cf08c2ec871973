#include "strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace flashgrad::gpt::detail {
namespace {

constexpr size_t max_utf8_length = 4;

/// The length of the character that starts `bytes`, or a negative number if there is none.
int64_t decode_character(std::string_view bytes, char32_t& character) {
  character = static_cast<unsigned char>(bytes[0]);
  if (character < 0x80) return 1;  // most text is ASCII, which needs no call
  utf8proc_int32_t code = 0;
  const auto length =
      utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(bytes.data()), std::ssize(bytes), &code);
  character = length > 0 ? code : replacement_character;
  return length;
}

/// Whether more bytes could complete a character. utf8proc does not tell cut-off input from invalid input, so this
/// tries the lowest and the highest continuation byte.
bool is_incomplete_character(std::string_view bytes) {
  return std::ranges::any_of(std::array{'\x80', '\xBF'}, [&](char continuation) {
    char32_t ignored = 0;
    return decode_character(std::string(bytes).append(max_utf8_length, continuation), ignored) > std::ssize(bytes);
  });
}

}  // namespace

Utf8Step next_utf8(std::string_view bytes) {
  char32_t character = 0;
  if (const int64_t length = decode_character(bytes, character); length > 0)
    return {character, static_cast<size_t>(length)};
  // As Unicode recommends, one U+FFFD replaces all of a character that is cut short.
  size_t length = 1;
  while (length < bytes.size() && is_incomplete_character(bytes.substr(0, length + 1))) ++length;
  return {replacement_character, length};
}

std::string to_utf8(std::u32string_view characters) {
  std::string text(characters.size() * max_utf8_length, '\0');
  auto* const start = reinterpret_cast<utf8proc_uint8_t*>(text.data());
  auto* end = start;
  for (const char32_t character : characters) {
    if (character < 0x80) {
      *end++ = character;
    } else {
      end += utf8proc_encode_char(static_cast<utf8proc_int32_t>(character), end);
    }
  }
  return text.substr(0, end - start);
}

std::u32string from_utf8(std::string_view bytes) {
  std::u32string characters;
  while (!bytes.empty()) {
    const auto [character, length] = next_utf8(bytes);
    characters += character;
    bytes.remove_prefix(length);
  }
  return characters;
}

size_t valid_utf8_prefix(std::string_view bytes) {
  size_t valid = 0;
  for (char32_t ignored = 0; valid < bytes.size();) {
    const int64_t length = decode_character({bytes.data() + valid, bytes.size() - valid}, ignored);
    if (length < 0) break;
    valid += length;
  }
  return valid;
}

size_t unfinished_utf8(std::string_view bytes) {
  for (size_t count = 1; count < max_utf8_length && count <= bytes.size(); ++count) {
    if (is_incomplete_character(bytes.substr(bytes.size() - count))) return count;
  }
  return 0;
}

std::string lowercased(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

std::string trimmed(std::string_view text) {
  text = text.substr(0, text.find_last_not_of(" \t") + 1);
  return std::string(text.substr(std::min(text.find_first_not_of(" \t"), text.size())));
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
