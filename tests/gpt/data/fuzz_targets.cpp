#include "fuzz_targets.h"

#include <flashgrad/gpt/data/decoder.h>
#include <flashgrad/gpt/data/text.h>
#include <flashgrad/gpt/util/strings.h>
#include <flashgrad/tensor/safetensors.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <optional>

namespace flashgrad::test {

namespace {

void require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

bool try_to_load(const std::string& bytes) {
  static const int file = memfd_create("fuzz", 0);
  static const std::string path = "/proc/self/fd/" + std::to_string(file);
  require(ftruncate(file, 0) == 0 && pwrite(file, bytes.data(), bytes.size(), 0) == std::ssize(bytes),
          "the input is written");
  try {
    int64_t elements = 0;
    for (const auto& [name, tensor] : load_safetensors(path).tensors)
      elements += std::ssize(tensor.to_vector<double>());
    require(elements <= std::ssize(bytes), "a file holds no more elements than bytes");
    return true;
  } catch (const Error& error) {
    require(std::string_view(error.what()).find(path) != std::string_view::npos, "a refusal names the file");
    return false;
  }
}

std::optional<std::u32string> decode_in_pieces(std::string_view bytes, const char* charset, size_t piece) {
  try {
    gpt::detail::Decoder decoder(charset, "the input");
    std::u32string characters;
    for (size_t at = 0; at < bytes.size(); at += piece) characters += decoder.decode(bytes.substr(at, piece));
    return characters += decoder.finish();
  } catch (const Error&) {
    return {};
  }
}

std::optional<gpt::Text> try_to_read(std::string_view bytes, const std::string& encoding) {
  try {
    return gpt::Text::from_string(std::string(bytes), "the input", encoding);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

/// Mutations seldom keep a header's length right, so an input that starts like JSON is a header up to its first line
/// end, and the data after that.
bool fuzz_safetensors(std::string_view input) {
  if (!input.starts_with('{')) return try_to_load(std::string(input));
  const uint64_t length = std::min(input.find('\n'), input.size() - 1) + 1;
  return try_to_load(std::string(reinterpret_cast<const char*>(&length), sizeof length) + std::string(input));
}

/// The first byte chooses the encoding and the size of the pieces.
bool fuzz_text(std::string_view input) {
  if (input.empty()) return false;
  const auto choice = static_cast<unsigned char>(input[0]);
  const std::string_view bytes = input.substr(1);
  const char* charset = std::array{"UTF-8", "UTF-16LE", "UTF-16BE", "WINDOWS-1252", "bytes", "CP932"}.at(choice % 6);
  require(decode_in_pieces(bytes, charset, 1 + choice / 5 % 7) == decode_in_pieces(bytes, charset, input.size()),
          "where the pieces end makes no difference");

  const std::optional<gpt::Text> text =
      try_to_read(bytes, std::array{"auto", "utf-8", "utf-16", "windows-1252", "bytes"}[choice % 5]);
  if (!text) return false;
  std::u32string characters;
  text->for_each_piece([&](std::u32string_view piece) { characters += piece; });
  require(std::ssize(characters) == text->size() && characters.size() <= bytes.size(), "the size is right");
  if (text->is_bytes()) return true;

  const std::string clean = gpt::detail::to_utf8(characters);
  require(gpt::detail::from_utf8(clean) == characters, "every character is a Unicode scalar value");
  const std::optional<gpt::Text> again = try_to_read("\xEF\xBB\xBF" + clean, "auto");
  require(again && again->fingerprint() == text->fingerprint(), "saving the text as UTF-8 changes nothing");
  return true;
}

}  // namespace flashgrad::test

#ifdef FLASHGRAD_FUZZ_TARGET
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  flashgrad::test::FLASHGRAD_FUZZ_TARGET({data, size});
  return 0;
}
#endif
