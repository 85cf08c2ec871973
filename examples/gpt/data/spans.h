// A text's spans of 64 characters, by whose hashes equal passages are known wherever they stand.
#pragma once

#include <array>
#include <utility>

#include "hash.h"
#include "text.h"

namespace flashgrad::gpt::detail {

constexpr int64_t span_length = 64;

/// The characters from `begin` up to `end`.
struct CharacterRange {
  int64_t begin = 0;
  int64_t end = 0;
};
/// In rising order, and apart from each other.
using CharacterRanges = std::vector<CharacterRange>;

int64_t total_length(const CharacterRanges& ranges);
/// What is in `ranges` and not in `removed`.
CharacterRanges without(const CharacterRanges& ranges, const CharacterRanges& removed);

/// Calls `visit(position, character, hash)` for each character, with the hash of the span that it ends. Stored runs
/// choose their validation text by it, so the function is part of their format.
template <class Visit>
void for_each_span(const Text& text, Visit visit) {
  constexpr uint64_t base = 0x9E3779B97F4A7C15;
  uint64_t oldest_weight = 1;
  for (int64_t i = 0; i < span_length; ++i) oldest_weight *= base;
  std::array<uint64_t, span_length> window{};
  uint64_t sum = 0;
  int64_t position = 0;
  text.for_each_piece([&](std::u32string_view piece) {
    for (const char32_t character : piece) {
      const uint64_t symbol = uint64_t{character} + 1;
      sum = sum * base + symbol - oldest_weight * std::exchange(window[position % span_length], symbol);
      visit(position++, character, scrambled(sum));
    }
  });
}

/// About how many characters the text would have without its repeats.
int64_t distinct_length(const Text& text);

/// The parts of `ranges` in `text` whose spans also occur within `other_ranges` of `other`.
CharacterRanges repeated_parts(const Text& text, const CharacterRanges& ranges, const Text& other,
                               const CharacterRanges& other_ranges);

}  // namespace flashgrad::gpt::detail
