#include "decoder.h"

#include <flashgrad/kernels/error.h>
#include <fmt/core.h>

#include <algorithm>

#include "utf8.h"

namespace flashgrad::gpt::detail {

namespace {

using namespace std::string_view_literals;

constexpr char32_t byte_order_mark = 0xFEFF;

/// Bytes 0x80 to 0x9F. The others are their own code points, as are the five that Windows leaves unassigned.
constexpr char16_t windows1252_block[32] = {0x20AC, 0x81,   0x201A, 0x192,  0x201E, 0x2026, 0x2020, 0x2021,
                                            0x2C6,  0x2030, 0x160,  0x2039, 0x152,  0x8D,   0x17D,  0x8F,
                                            0x90,   0x2018, 0x2019, 0x201C, 0x201D, 0x2022, 0x2013, 0x2014,
                                            0x2DC,  0x2122, 0x161,  0x203A, 0x153,  0x9D,   0x17E,  0x178};

/// Files that people mistake for plain text.
constexpr std::pair<std::string_view, const char*> signatures[] = {
    {"%PDF-", "a PDF file"},
    {"PK\x03\x04", "a ZIP archive (as Word and EPUB files are)"},
    {"\x1F\x8B", "a gzip-compressed file"},
    {"\xFD\x37zXZ", "an xz-compressed file"},
    {"\x28\xB5\x2F\xFD", "a zstd-compressed file"}};

/// Tabs, line and page ends, the end mark of DOS and terminal escapes do occur in text.
bool is_foreign_to_text(char32_t c) { return c < 0x20 && (c < '\a' || c > '\r') && c != 0x1A && c != 0x1B; }

char32_t utf16_unit(std::string_view bytes, size_t at, Format format) {
  const auto first = static_cast<unsigned char>(bytes[at]);
  const auto second = static_cast<unsigned char>(bytes[at + 1]);
  return format == Format::utf16_little ? first | second << 8 : first << 8 | second;
}

bool is_high_surrogate(char32_t unit) { return unit >= 0xD800 && unit < 0xDC00; }
bool is_low_surrogate(char32_t unit) { return unit >= 0xDC00 && unit < 0xE000; }

/// The share of ASCII in `head` when read as UTF-16, or -1 if that gives no text.
double utf16_ascii_share(std::string_view head, Format format) {
  double ascii = 0;
  char32_t previous = 0;
  for (size_t at = 0; at + 1 < head.size(); at += 2) {
    const char32_t unit = utf16_unit(head, at, format);
    if (is_foreign_to_text(unit) || is_high_surrogate(previous) != is_low_surrogate(unit)) return -1;
    if (unit < 0x80) ascii += 2;
    previous = unit;
  }
  return head.size() < 2 ? -1 : ascii / static_cast<double>(head.size());
}

}  // namespace

Sniffed sniff(std::string_view head, Encoding requested, const std::string& name) {
  if (requested == Encoding::bytes) return {Format::bytes};
  if (head.starts_with("\xFF\xFE\0\0"sv) || head.starts_with("\0\0\xFE\xFF"sv)) {
    throw Error(fmt::format("{} is UTF-32. Convert it with `iconv -f UTF-32 -t UTF-8`", name));
  }
  if (head.starts_with("\xEF\xBB\xBF")) return {Format::utf8};
  if (head.starts_with("\xFF\xFE")) return {Format::utf16_little};
  if (head.starts_with("\xFE\xFF")) return {Format::utf16_big};

  const Format plain = requested == Encoding::windows1252 ? Format::windows1252 : Format::utf8;
  for (const auto& [signature, kind] : signatures) {
    if (head.starts_with(signature)) return {plain, kind};
  }
  const bool has_zero = head.find('\0') != std::string_view::npos;
  const size_t foreign = std::count_if(head.begin(), head.end(), [](unsigned char c) { return is_foreign_to_text(c); });
  const bool is_utf8 = valid_utf8_prefix(head) + unfinished_utf8(head) == head.size();
  // A few stray control characters, as logs have, do not make a file binary.
  if (is_utf8 && foreign <= head.size() / 50) return {plain};

  const double little = utf16_ascii_share(head, Format::utf16_little);
  const double big = utf16_ascii_share(head, Format::utf16_big);
  const double share = std::max(little, big);
  if (share > 0.5 || (share >= 0 && requested == Encoding::utf16)) {
    return {big > little ? Format::utf16_big : Format::utf16_little};
  }
  if (has_zero && share > 0) return {plain, "a binary file, or else UTF-16, which --encoding utf-16 reads"};
  return {plain, has_zero || (foreign > head.size() / 50 && !is_utf8) ? "a binary file" : ""};
}

std::u32string_view Decoder::decode(std::string_view bytes) {
  pending_ += bytes;
  characters_.resize(pending_.size());
  count_ = 0;
  const bool is_utf16 = format_ == Format::utf16_little || format_ == Format::utf16_big;
  const size_t used = format_ == Format::utf8 ? decode_utf8(pending_)
                      : is_utf16              ? decode_utf16(pending_)
                                              : decode_single_bytes(pending_);
  pending_.erase(0, used);
  offset_ += static_cast<int64_t>(used);
  return {characters_.data(), count_};
}

void Decoder::finish() const {
  if (!pending_.empty()) refuse(offset_, pending_[0]);
}

inline void Decoder::emit(char32_t character) {
  if (character == byte_order_mark) return;
  if (character != '\n' || !after_return_) characters_[count_++] = character == '\r' ? '\n' : character;
  after_return_ = character == '\r';
}

size_t Decoder::decode_utf8(std::string_view bytes) {
  size_t at = 0;
  while (at < bytes.size()) {
    if (const auto byte = static_cast<unsigned char>(bytes[at]); byte < 0x80) {
      emit(byte);
      ++at;
      continue;
    }
    const Utf8Step step = next_utf8(bytes.substr(at));
    if (step.status == Utf8Step::unfinished) break;
    if (step.status == Utf8Step::invalid) refuse(offset_ + static_cast<int64_t>(at), bytes[at]);
    seen_beyond_ascii_ = true;
    emit(step.character);
    at += step.length;
  }
  return at;
}

size_t Decoder::decode_utf16(std::string_view bytes) {
  size_t at = 0;
  while (at + 2 <= bytes.size()) {
    const char32_t unit = utf16_unit(bytes, at, format_);
    const bool is_pair = is_high_surrogate(unit);
    if (is_pair && at + 4 > bytes.size()) break;
    const char32_t last = is_pair ? utf16_unit(bytes, at + 2, format_) : unit;
    if (is_low_surrogate(last) != is_pair) refuse(offset_ + static_cast<int64_t>(at), bytes[at]);
    emit(is_pair ? 0x10000 + ((unit - 0xD800) << 10 | (last - 0xDC00)) : unit);
    at += is_pair ? 4 : 2;
  }
  return at;
}

size_t Decoder::decode_single_bytes(std::string_view bytes) {
  for (const unsigned char byte : bytes) {
    if (format_ == Format::bytes) {
      characters_[count_++] = byte;
    } else {
      emit(byte >= 0x80 && byte < 0xA0 ? windows1252_block[byte - 0x80] : byte);
    }
  }
  return bytes.size();
}

void Decoder::refuse(int64_t offset, char byte) const {
  if (format_ != Format::utf8) {
    throw Error(
        fmt::format("{} is not whole UTF-16: it has half a character at offset {}. `iconv -c -f UTF-16 -t UTF-8` "
                    "drops such parts",
                    name_, offset));
  }
  const char* advice =
      seen_beyond_ascii_
          ? "What comes before is UTF-8, so the file is cut short, damaged or joined from two encodings. "
            "`iconv -c -f UTF-8 -t UTF-8` drops the bad bytes, and --encoding bytes reads them as they are"
          : "If it is Western European text, --encoding windows-1252 reads it. Otherwise convert it with iconv, or "
            "give --encoding bytes";
  throw Error(fmt::format("{} is not UTF-8: byte 0x{:02X} at offset {} starts no character. {}", name_,
                          static_cast<unsigned char>(byte), offset, advice));
}

}  // namespace flashgrad::gpt::detail
