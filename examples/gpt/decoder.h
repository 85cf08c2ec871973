// From a file's bytes to its characters.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "text.h"

namespace flashgrad::gpt::detail {

enum class Format : unsigned char { utf8, utf16_little, utf16_big, windows1252, bytes };

/// How much of a file `sniff` wants to see.
inline constexpr size_t sniffed_bytes = 8192;

struct Sniffed {
  Format format = Format::utf8;
  std::string binary;  ///< if the file is not text, what it is instead, as in "a PDF file"
};

/// Judges a file by its start. What the bytes prove, such as a byte-order mark, counts for more than `requested`, so
/// that one flag reads a folder of mixed files.
Sniffed sniff(std::string_view head, Encoding requested, const std::string& name);

/// Decodes one file, in pieces that may end anywhere. Unless the format is `bytes`, every kind of line end becomes a
/// line feed, and byte-order marks are dropped.
class Decoder {
 public:
  Decoder(Format format, std::string name) : format_(format), name_(std::move(name)) {}

  /// The characters that these bytes complete, valid until the next call. Throws with the offset of a bad byte.
  std::u32string_view decode(std::string_view bytes);
  /// Throws if the file ended inside a character.
  void finish() const;

 private:
  /// Each returns the number of bytes that it used.
  size_t decode_utf8(std::string_view bytes);
  size_t decode_utf16(std::string_view bytes);
  size_t decode_single_bytes(std::string_view bytes);
  void emit(char32_t character);
  [[noreturn]] void refuse(int64_t offset, char byte) const;

  Format format_;
  std::string name_;
  std::string pending_;  ///< bytes not yet decoded
  int64_t offset_ = 0;   ///< of `pending_` in the file
  std::u32string characters_;
  size_t count_ = 0;  ///< of `characters_` in use
  bool after_return_ = false;
  bool seen_beyond_ascii_ = false;
};

}  // namespace flashgrad::gpt::detail
