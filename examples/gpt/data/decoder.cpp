#include "decoder.h"

#include <algorithm>
#include <cerrno>

#include "../util/strings.h"

namespace flashgrad::gpt::detail {
namespace {

using namespace std::string_view_literals;

constexpr char32_t byte_order_mark = 0xFEFF;
constexpr const char* windows1252_charset = "WINDOWS-1252";
constexpr size_t head_bytes = 8192;

/// UTF-32LE's comes first, since it starts with UTF-16LE's.
constexpr std::pair<std::string_view, const char*> byte_order_marks[] = {{"\xFF\xFE\0\0"sv, "UTF-32LE"},
                                                                         {"\0\0\xFE\xFF"sv, "UTF-32BE"},
                                                                         {"\xFF\xFE", "UTF-16LE"},
                                                                         {"\xFE\xFF", "UTF-16BE"},
                                                                         {"\xEF\xBB\xBF", utf8_charset}};

/// Files that people mistake for plain text.
constexpr std::pair<std::string_view, const char*> binary_signatures[] = {
    {"%PDF-", "a PDF file"},
    {"PK\x03\x04", "a ZIP archive (as Word and EPUB files are)"},
    {"\x1F\x8B", "a gzip-compressed file"},
    {"\xFD\x37zXZ", "an xz-compressed file"},
    {"\x28\xB5\x2F\xFD", "a zstd-compressed file"}};

/// Null if iconv lacks it.
iconv_t open_converter(const std::string& charset) {
  iconv_t converter = iconv_open("UTF-32LE", charset.c_str());
  return reinterpret_cast<intptr_t>(converter) == -1 ? nullptr : converter;
}

/// As in "utf16le".
std::string canonical_name(std::string charset) {
  std::erase_if(charset, [](char letter) { return letter == '-' || letter == '_'; });
  return lowercased(charset);
}

/// Whether even ASCII takes several bytes a character.
bool is_wide_charset(const std::string& charset) {
  const std::string name = canonical_name(charset);
  return name.starts_with("utf16") || name.starts_with("utf32") || name.starts_with("ucs") ||
         name.starts_with("unicode");
}

bool is_ascii_character(char32_t c) { return c < 0x80; }
bool is_space_or_line_feed(char32_t c) { return c == ' ' || c == '\n'; }

/// Tabs, line and page ends, the end mark of DOS and terminal escapes do occur in text.
bool is_binary_control(char32_t c) { return c < 0x20 && (c < '\a' || c > '\r') && c != 0x1A && c != 0x1B; }

/// Empty unless `head` decodes as text in this charset. A single control character rules it out, since a file of 16-bit
/// token ids may decode with only a few.
std::u32string try_decoding(std::string_view head, const std::string& charset) try {
  const std::u32string text(Decoder(charset, "").decode(head));
  return std::ranges::none_of(text, is_binary_control) ? text : U"";
} catch (const Error&) {
  return {};
}

/// Almost any bytes decode as UTF-16, but only in the right byte order do they give spaces, line ends or ASCII.
bool confirms_wide_charset(std::u32string_view text) {
  return !text.empty() &&
         (std::ranges::any_of(text, is_space_or_line_feed) || std::ranges::all_of(text, is_ascii_character));
}

}  // namespace

FileFormat detect_format(const ByteReader& read, const std::string& encoding, const std::string& name) {
  if (encoding == raw_bytes) return {raw_bytes};
  std::string head;
  read([&](std::string_view bytes) {
    head = bytes.substr(0, head_bytes);
    return false;
  });
  for (const auto& [mark, charset] : byte_order_marks) {
    if (head.starts_with(mark)) return {charset};
  }
  const std::string charset = encoding == "auto" ? utf8_charset : encoding;
  for (const auto& [signature, kind] : binary_signatures) {
    if (head.starts_with(signature)) return {charset, kind};
  }

  const bool is_utf8 = valid_utf8_prefix(head) + unfinished_utf8(head) == head.size();
  const auto zeros = std::ranges::count(head, '\0');
  // A few stray control characters, as logs have, do not make a file binary.
  const bool has_few_controls = std::ranges::count_if(head, is_binary_control) <= std::ssize(head) / 50;
  // In UTF-16 every space and line feed comes with a zero byte.
  const bool is_narrow_text = has_few_controls && std::ranges::count_if(head, is_space_or_line_feed) > zeros;
  const bool is_wide = is_wide_charset(charset);
  if (is_wide) {
    // Under a UTF-16 or UTF-32 flag, a UTF-8 file is still read as UTF-8. But ASCII and most kana in UTF-16 are valid
    // UTF-8 by accident. So the flag wins if the zero bytes fit it, or if the bytes are an even number of ASCII
    // characters with no space or line end.
    const bool may_be_kana = !head.empty() && head.size() % 2 == 0 && std::ranges::all_of(head, is_ascii_character);
    if (is_utf8 && (is_narrow_text || (zeros == 0 && !may_be_kana))) return {utf8_charset};
    if (confirms_wide_charset(try_decoding(head, charset))) return {charset};
  }

  for (const char* utf16 : {"utf-16le", "utf-16be"}) {
    if (zeros == 0 || is_narrow_text || !confirms_wide_charset(try_decoding(head, utf16))) continue;
    fail("{} is UTF-16 with no byte-order mark{}. Save it as UTF-8, or give --encoding {}", name,
         is_wide ? ", and is not " + charset : "", utf16);
  }
  if (encoding == "auto" && is_utf8 && head.find("\x1B$B") != std::string::npos)
    throw Error(name + " has the escapes of ISO-2022-JP. Give --encoding iso-2022-jp, or utf-8 to keep them");

  if (!is_wide && is_utf8 && (zeros == 0 || has_few_controls)) return {charset};
  if (!is_wide && zeros > 0) return {charset, "a binary file"};
  const bool is_text = (zeros == 0 && has_few_controls) || !try_decoding(head, charset).empty();
  return {charset, is_text ? "" : "a binary file"};
}

void prefer_utf8(const ByteReader& read, FileFormat& format) {
  if (format.charset == raw_bytes || format.charset == utf8_charset || is_wide_charset(format.charset)) return;
  std::string rest;  // from the first byte that is not part of a whole character
  size_t offset = 0;
  bool has_non_ascii = false;
  bool has_utf8_word = false;
  read([&](std::string_view bytes) {
    const size_t valid = valid_utf8_prefix(rest += bytes);
    for (size_t at = 0; at < valid && !has_utf8_word; ++at) {
      has_non_ascii = has_non_ascii || !is_ascii_character(rest[at]);
      has_utf8_word = has_non_ascii && is_space_or_line_feed(rest[at]);
    }
    offset += valid;
    rest.erase(0, valid);
    return rest.size() == unfinished_utf8(rest);
  });
  // A file of 7-bit bytes keeps the charset, because ISO-2022-JP and UTF-7 use no others.
  if (rest.empty() && has_non_ascii) {
    // A few characters of a multi-byte charset can be valid UTF-8 by accident.
    if (format.charset != windows1252_charset) format.note = "is valid UTF-8, so it is not read as " + format.charset;
    format.charset = utf8_charset;
  } else if (has_utf8_word) {
    format.note =
        fmt::format("is read as {}, but it is UTF-8 up to an invalid byte at offset {}", format.charset, offset);
  }
}

Decoder::Decoder(std::string charset, std::string name) : charset_(std::move(charset)), name_(std::move(name)) {
  if (charset_ == raw_bytes) return;
  converter_ = open_converter(charset_);
  if (converter_ == nullptr) fail("cannot read {}: iconv does not know {}", name_, charset_);
}

Decoder::~Decoder() {
  if (converter_ != nullptr) iconv_close(converter_);
}

std::u32string_view Decoder::decode(std::string_view bytes) {
  count_ = 0;
  characters_.resize(pending_.size() + bytes.size() + 8);
  if (converter_ == nullptr) {
    for (const unsigned char byte : bytes) characters_[count_++] = byte;
    return {characters_.data(), count_};
  }
  pending_ += bytes;
  char* next = pending_.data();
  size_t left = pending_.size();
  while (convert(&next, &left) == EILSEQ) {
    if (charset_ != windows1252_charset) {
      normalised();
      refuse(offset_ + (next - pending_.data()), *next);
    }
    // Windows reads its five unassigned bytes as their own code points, and iconv refuses them.
    characters_[count_++] = static_cast<unsigned char>(*next++);
    --left;
  }
  offset_ += next - pending_.data();
  pending_.erase(0, pending_.size() - left);
  return normalised();
}

std::u32string_view Decoder::finish() {
  if (!pending_.empty()) refuse(offset_, pending_[0]);
  count_ = 0;
  characters_.resize(8);
  if (converter_ != nullptr) convert(nullptr, nullptr);
  return normalised();
}

int Decoder::convert(char** bytes, size_t* left) {
  for (;; characters_.resize(2 * characters_.size())) {
    auto* out = reinterpret_cast<char*>(characters_.data() + count_);
    size_t free_bytes = (characters_.size() - count_) * sizeof(char32_t);
    const int error = iconv(converter_, bytes, left, &out, &free_bytes) == static_cast<size_t>(-1) ? errno : 0;
    count_ = characters_.size() - free_bytes / sizeof(char32_t);
    if (error != E2BIG) return error;
  }
}

std::u32string_view Decoder::normalised() {
  char32_t* kept = characters_.data();
  for (const char32_t character : std::u32string_view(kept, count_)) {
    bits_seen_ |= character;
    if (character == byte_order_mark) continue;
    if (character != '\n' || !after_return_) *kept++ = character == '\r' ? '\n' : character;
    after_return_ = character == '\r';
  }
  return {characters_.data(), kept};
}

void Decoder::refuse(int64_t offset, char byte) const {
  std::string advice = fmt::format("Check --encoding, or drop such bytes with `iconv -c -f {} -t UTF-8`", charset_);
  if (charset_ == utf8_charset) {
    advice = bits_seen_ >= 0x80
                 ? "What comes before is UTF-8, so the file is cut short, damaged or joined from two encodings. "
                   "`iconv -c -f UTF-8 -t UTF-8` drops the bad bytes, and --encoding bytes reads them as they are"
                 : "If it is Western European text, --encoding windows-1252 reads it. Otherwise give its own "
                   "encoding, such as utf-16, shift_jis or gbk, or --encoding bytes";
  }
  fail("{} is not {}: byte 0x{:02X} at offset {} starts no character. {}", name_, charset_,
       static_cast<unsigned char>(byte), offset, advice);
}

}  // namespace flashgrad::gpt::detail

std::string flashgrad::gpt::parse_encoding(const std::string& name) {
  using namespace detail;
  // Files saved as Shift JIS are in Windows' variant, CP932. iconv's SHIFT_JIS would turn backslashes into yen signs.
  static const std::map<std::string, std::string> spellings = {{"auto", "auto"},
                                                               {"bytes", raw_bytes},
                                                               {"utf8", utf8_charset},
                                                               {"utf16", "UTF-16LE"},
                                                               {"shiftjis", "CP932"},
                                                               {"sjis", "CP932"},
                                                               {"cp1252", windows1252_charset},
                                                               {"windows1252", windows1252_charset},
                                                               {"latin1", windows1252_charset},
                                                               {"iso88591", windows1252_charset}};
  if (const auto found = spellings.find(canonical_name(name)); found != spellings.end()) return found->second;
  // To iconv, no name means the locale's, and "//IGNORE" drops text.
  iconv_t converter = name.empty() || name.find('/') != std::string::npos ? nullptr : open_converter(name);
  if (converter != nullptr && iconv_close(converter) == 0) return name;
  fail(
      "--encoding must be auto, bytes, or a name that `iconv -l` lists, such as utf-8, utf-16, windows-1252, "
      "shift_jis or gbk, not \"{}\"",
      name);
}
