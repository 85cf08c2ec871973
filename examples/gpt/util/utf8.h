// UTF-8, as the text reader, the tokenizers and the report need it.
#pragma once

#include <string>
#include <string_view>

namespace flashgrad::gpt::detail {

inline constexpr char32_t replacement_character = 0xFFFD;

struct Utf8Step {
  enum Status : unsigned char { valid, invalid, unfinished };

  Status status;
  int length;  ///< of the character, or of the longest start of one; at least 1
  char32_t character = replacement_character;
};

/// What `bytes`, which may not be empty, starts with.
Utf8Step next_utf8(std::string_view bytes);
void append_utf8(std::string& text, char32_t character);
std::string to_utf8(std::u32string_view characters);
/// U+FFFD stands for whatever is not a character.
std::u32string from_utf8(std::string_view bytes);
inline std::string repair_utf8(std::string_view bytes) { return to_utf8(from_utf8(bytes)); }
/// How many bytes at the start are whole characters.
size_t valid_utf8_prefix(std::string_view bytes);
/// How many bytes at the end start a character without finishing it.
size_t unfinished_utf8(std::string_view bytes);

}  // namespace flashgrad::gpt::detail
