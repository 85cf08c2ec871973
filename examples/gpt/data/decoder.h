// From a file's bytes to its characters.
#pragma once

#include <iconv.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "text.h"

namespace flashgrad::gpt::detail {

// A charset is a name for iconv, or this one, under which each byte is a character.
inline constexpr const char* raw_bytes = "bytes";
inline constexpr const char* utf8_charset = "UTF-8";
inline constexpr const char* windows1252_charset = "WINDOWS-1252";

bool iconv_knows(const std::string& charset);

/// Decodes one file, in pieces that may end anywhere. Except for raw bytes, every kind of line end becomes a line feed,
/// and byte-order marks are dropped.
class Decoder {
 public:
  Decoder(std::string charset, std::string name);
  ~Decoder();
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  /// The characters that these bytes complete, valid until the next call. Throws with the offset of a bad byte.
  std::u32string_view decode(std::string_view bytes);
  /// Any character that was held back for an accent. Throws if the file ended inside one.
  std::u32string_view finish();

 private:
  /// Converts as far as it can, and returns errno or 0. With null, it ends the conversion.
  int convert(char** bytes, size_t* left);
  std::u32string_view cleaned();
  [[noreturn]] void refuse(int64_t offset, char byte) const;

  std::string charset_;
  std::string name_;
  iconv_t converter_ = nullptr;
  std::string pending_;  ///< bytes not yet decoded
  int64_t offset_ = 0;   ///< of `pending_` in the file
  std::u32string characters_;
  size_t count_ = 0;  ///< of `characters_` in use
  bool after_return_ = false;
  char32_t bits_seen_ = 0;
};

/// How much of a file `sniff` wants to see.
inline constexpr size_t sniffed_bytes = 8192;

struct Sniffed {
  std::string charset;
  std::string binary;  ///< if the file is not text, what it is instead, as in "a PDF file"
};

/// Judges a file by its start. What the bytes prove, such as a byte-order mark, counts for more than the options, so
/// that one flag reads a folder of mixed files.
Sniffed sniff(std::string_view head, const TextOptions& options, const std::string& name);

}  // namespace flashgrad::gpt::detail
