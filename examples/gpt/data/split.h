// Which tenth of a text a run validates on. It depends on the characters alone, not on the seed or the tokens.
#pragma once

#include <flashgrad/tensor/tensor.h>

#include <array>
#include <optional>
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

/// A text's parts, and the side that each is on.
struct Split {
  std::vector<int64_t> cuts;   ///< for `for_each_part`
  std::vector<bool> held_out;  ///< from training
  /// Parts that are held out and yet do not validate, since the training text has them elsewhere. It may be empty.
  std::vector<bool> repeats{};
  int64_t block_length = 0;            ///< that `by_content` took
  std::vector<int64_t> item_hashes{};  ///< of each part, if the parts are items
  std::string rule{};  ///< the --split that one text was cut by, which is not always the one that was asked for

  /// Blocks that begin wherever a span's hash is low, so that a passage is on the same side in every copy of it, and
  /// in every later version of the text. `block_length` is taken if it suits. Empty if the text only repeats itself.
  static std::optional<Split> by_content(const Text& text, int64_t block_length);
  /// The end of each of some equal stretches. There are more and longer blocks in a longer text.
  static Split in_blocks(int64_t characters);
  /// Of the different items, the tenth that have the lowest hashes, and at least one. Those that are `trained` already
  /// are passed over, unless all are.
  static Split of_items(std::vector<int64_t> hashes, const Tensor& trained);

  std::vector<uint32_t> side(bool validation) const;
  /// The same in characters, for one text of this size.
  CharacterRanges ranges(bool validation, int64_t characters) const;
};

/// Each item's `item_hash`, in the text's order.
std::vector<int64_t> hash_items(const Text& text);
/// These and any `more`, sorted and each once.
Tensor hash_set(std::vector<int64_t> hashes, const Tensor& more = {});

}  // namespace flashgrad::gpt::detail
