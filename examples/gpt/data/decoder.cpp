#include "decoder.h"

#include <flashgrad/kernels/error.h>
#include <fmt/format.h>

#include <algorithm>
#include <cerrno>

#include "../util/strings.h"

namespace flashgrad::gpt::detail {
namespace {

constexpr char32_t byte_order_mark = 0xFEFF;

/// Null if iconv lacks it.
iconv_t open_converter(const std::string& charset) {
  iconv_t converter = iconv_open("UTF-32LE", charset.c_str());
  return reinterpret_cast<intptr_t>(converter) == -1 ? nullptr : converter;
}

}  // namespace

bool iconv_knows(const std::string& charset) {
  // To iconv, no name means the locale's, and "//IGNORE" drops text.
  iconv_t converter = charset.empty() || charset.find('/') != std::string::npos ? nullptr : open_converter(charset);
  return converter != nullptr && iconv_close(converter) == 0;
}

Decoder::Decoder(std::string charset, std::string name) : charset_(std::move(charset)), name_(std::move(name)) {
  if (charset_ == raw_bytes) return;
  converter_ = open_converter(charset_);
  if (converter_ == nullptr) throw Error(fmt::format("cannot read {}: iconv does not know {}", name_, charset_));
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
      cleaned();
      refuse(offset_ + (next - pending_.data()), *next);
    }
    // Windows reads its five unassigned bytes as their own code points, and iconv refuses them.
    characters_[count_++] = static_cast<unsigned char>(*next++);
    --left;
  }
  offset_ += next - pending_.data();
  pending_.erase(0, pending_.size() - left);
  return cleaned();
}

std::u32string_view Decoder::finish() {
  if (!pending_.empty()) refuse(offset_, pending_[0]);
  count_ = 0;
  characters_.resize(8);
  if (converter_ != nullptr) convert(nullptr, nullptr);
  return cleaned();
}

int Decoder::convert(char** bytes, size_t* left) {
  for (;; characters_.resize(2 * characters_.size())) {
    auto* out = reinterpret_cast<char*>(characters_.data() + count_);
    size_t room = (characters_.size() - count_) * sizeof(char32_t);
    const int error = iconv(converter_, bytes, left, &out, &room) == static_cast<size_t>(-1) ? errno : 0;
    count_ = characters_.size() - room / sizeof(char32_t);
    if (error != E2BIG) return error;
  }
}

std::u32string_view Decoder::cleaned() {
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
                   "encoding, such as shift_jis or gbk, or --encoding bytes";
  }
  throw Error(fmt::format("{} is not {}: byte 0x{:02X} at offset {} starts no character. {}", name_, charset_,
                          static_cast<unsigned char>(byte), offset, advice));
}

}  // namespace flashgrad::gpt::detail

namespace flashgrad::gpt {
namespace {

using namespace std::string_view_literals;

/// Files that people mistake for plain text.
constexpr std::pair<std::string_view, const char*> signatures[] = {
    {"%PDF-", "a PDF file"},
    {"PK\x03\x04", "a ZIP archive (as Word and EPUB files are)"},
    {"\x1F\x8B", "a gzip-compressed file"},
    {"\xFD\x37zXZ", "an xz-compressed file"},
    {"\x28\xB5\x2F\xFD", "a zstd-compressed file"}};

/// Tabs, line and page ends, the end mark of DOS and terminal escapes do occur in text.
bool is_foreign_to_text(char32_t c) { return c < 0x20 && (c < '\a' || c > '\r') && c != 0x1A && c != 0x1B; }

/// The share of `head` that is ASCII when read in a charset of two bytes a character, or -1 if that gives no text.
double ascii_share(std::string_view head, const std::string& charset) try {
  detail::Decoder decoder(charset, "");
  const std::u32string_view text = decoder.decode(head);
  if (head.size() < 2 || std::ranges::any_of(text, is_foreign_to_text)) return -1;
  auto ascii = std::ranges::count_if(text, [](char32_t c) { return c < 0x80; });
  // The decoder has made one character of each CRLF.
  const std::string_view line_end = charset.ends_with("BE") ? "\0\r\0\n"sv : "\r\0\n\0"sv;
  for (size_t at = 0; at + 4 <= head.size(); at += 2) ascii += head.substr(at, 4) == line_end ? 1 : 0;
  return 2 * static_cast<double>(ascii) / static_cast<double>(head.size());
} catch (const Error&) {
  return -1;
}

/// Kana in UTF-16 are valid UTF-8 too, but without its longer characters, its line ends or an odd length.
bool is_plainly_not_utf16(std::string_view utf8) {
  const bool has_sign = std::ranges::any_of(utf8, [](unsigned char c) { return c >= 0x80 || c == '\n'; });
  return utf8.size() % 2 == 1 || (has_sign && utf8.find('\0') == std::string_view::npos);
}

std::string spelling(std::string_view name) {
  std::string key;
  for (const unsigned char c : name) {
    if (c != '-' && c != '_') key += static_cast<char>(std::tolower(c));
  }
  return key;
}

std::string requested_charset(const TextOptions& options) {
  if (options.encoding == Encoding::windows1252) return detail::windows1252_charset;
  if (options.encoding != Encoding::named) return detail::utf8_charset;
  // What is saved as Shift JIS is Windows' form of it. iconv's own would turn every backslash into a yen sign.
  const std::string key = spelling(options.encoding_name);
  if (key == "shiftjis" || key == "sjis") return "CP932";
  if (detail::iconv_knows(options.encoding_name)) return options.encoding_name;
  throw Error(fmt::format(
      "--encoding must be auto, bytes, or a name that `iconv -l` lists, such as utf-8, utf-16, windows-1252, "
      "shift_jis or gbk, not \"{}\"",
      options.encoding_name));
}

}  // namespace

const char* name(Encoding encoding) {
  constexpr const char* names[] = {"auto", "utf-8", "utf-16", "windows-1252", "bytes", "named"};
  return names[static_cast<int>(encoding)];
}

Encoding parse_encoding(std::string_view name) {
  static const std::map<std::string, Encoding> spellings = {
      {"auto", Encoding::automatic},     {"utf8", Encoding::utf8},           {"utf16", Encoding::utf16},
      {"bytes", Encoding::bytes},        {"cp1252", Encoding::windows1252},  {"windows1252", Encoding::windows1252},
      {"latin1", Encoding::windows1252}, {"iso88591", Encoding::windows1252}};
  if (const auto found = spellings.find(spelling(name)); found != spellings.end()) return found->second;
  requested_charset({.encoding = Encoding::named, .encoding_name = std::string(name)});
  return Encoding::named;
}

detail::Sniffed detail::sniff(std::string_view head, const TextOptions& options, const std::string& name) {
  if (options.encoding == Encoding::bytes) return {raw_bytes};
  const bool is_named = options.encoding == Encoding::named;
  if (head.starts_with("\xFF\xFE\0\0"sv) || head.starts_with("\0\0\xFE\xFF"sv)) {
    if (is_named) return {"UTF-32"};
    throw Error(fmt::format("{} is UTF-32, which --encoding utf-32 reads", name));
  }
  if (head.starts_with("\xEF\xBB\xBF")) return {utf8_charset};
  if (head.starts_with("\xFF\xFE")) return {"UTF-16LE"};
  if (head.starts_with("\xFE\xFF")) return {"UTF-16BE"};

  const std::string plain = requested_charset(options);
  for (const auto& [signature, kind] : signatures) {
    if (head.starts_with(signature)) return {plain, kind};
  }
  if (is_named && ascii_share(head, plain) >= 0) return {plain};
  const bool has_zero = head.find('\0') != std::string_view::npos;
  const size_t foreign = std::ranges::count_if(head, [](unsigned char c) { return is_foreign_to_text(c); });
  const bool is_utf8 = valid_utf8_prefix(head) + unfinished_utf8(head) == head.size();
  // A few stray control characters, as logs have, do not make a file binary.
  const bool is_utf8_text = is_utf8 && foreign <= head.size() / 50;
  if (is_utf8_text && (options.encoding != Encoding::utf16 || is_plainly_not_utf16(head))) return {plain};

  const double little = ascii_share(head, "UTF-16LE");
  const double big = ascii_share(head, "UTF-16BE");
  const double share = std::max(little, big);
  if (share > 0.5 || (share >= 0 && options.encoding == Encoding::utf16)) {
    return {big > little ? "UTF-16BE" : "UTF-16LE"};
  }
  if (is_utf8_text) return {plain};
  if (has_zero && share > 0) return {plain, "a binary file, or else UTF-16, which --encoding utf-16 reads"};
  return {plain, has_zero || (foreign > head.size() / 50 && !is_utf8) ? "a binary file" : ""};
}

}  // namespace flashgrad::gpt
