// Which tenth of a text a run validates on. It depends on the characters alone, not on the seed or the tokens.
#pragma once

#include "passages.h"
#include "spans.h"

namespace flashgrad::gpt::detail {

/// A text's parts, and the side that each is on.
struct Split {
  std::vector<int64_t> cuts;   ///< for `for_each_part`
  std::vector<bool> held_out;  ///< from training
  /// Parts that are held out and yet do not validate, since the training text has them elsewhere. It may be empty.
  std::vector<bool> repeats{};
  int64_t block_length = 0;            ///< that `by_content` took
  std::vector<int64_t> item_hashes{};  ///< of each part, if the parts are items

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
