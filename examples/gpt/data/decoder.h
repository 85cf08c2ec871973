// From a file's bytes to its characters.
#pragma once

#include <iconv.h>

#include "text.h"

namespace flashgrad::gpt::detail {

/// A charset is a name for iconv, or this one, under which each byte is a character.
inline constexpr const char* raw_bytes = "bytes";
inline constexpr const char* utf8_charset = "UTF-8";

/// Gets a piece of a file, and returns whether it wants the next.
using ByteVisitor = std::function<bool(std::string_view)>;
/// Hands a file's pieces to the visitor, from the start at each call.
using ByteReader = std::function<void(const ByteVisitor&)>;

struct FileFormat {
  std::string charset;
  std::string binary{};  ///< if the file is not text, what it is instead, as in "a PDF file"
  std::string note{};    ///< a warning that the charset may be wrong, printed after the file's name
};

/// Detects a file's format from its first 8 KiB. A byte-order mark decides the charset. Otherwise `encoding`, from
/// `parse_encoding`, does, except that `prefer_utf8` may override it. It throws for files that would decode without an
/// error but wrongly: UTF-16 with no mark, and ISO-2022-JP under "auto".
FileFormat detect_format(const ByteReader& read, const std::string& encoding, const std::string& name);

/// Switches a legacy charset to UTF-8 if the whole file is valid UTF-8 and not all ASCII, so that one --encoding reads
/// a mixed folder.
void prefer_utf8(const ByteReader& read, FileFormat& format);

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
  /// Any character that iconv held back in case a combining accent followed. Throws if the file ends inside a
  /// character.
  std::u32string_view finish();

 private:
  /// Converts as far as it can, and returns errno or 0. With null, it ends the conversion.
  int convert(char** bytes, size_t* left);
  std::u32string_view normalised();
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

}  // namespace flashgrad::gpt::detail
