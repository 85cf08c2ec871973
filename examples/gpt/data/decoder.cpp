#include "decoder.h"

#include <flashgrad/kernels/error.h>
#include <fmt/format.h>

#include <algorithm>
#include <cerrno>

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
