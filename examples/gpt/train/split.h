// Which tenth of a text a run validates on. It depends on the characters alone, not on the seed or the tokens.
#pragma once

#include "passages.h"

namespace flashgrad::gpt::detail {

/// A text's parts, and the side that each is on.
struct Split {
  std::vector<int64_t> cuts;  ///< for `for_each_part`
  std::vector<bool> validates;
  Tensor item_hashes{};  ///< of the different items, sorted

  /// The end of each of some equal stretches. There are more and longer blocks in a longer text.
  static Split in_blocks(int64_t characters);
  /// The tenth of the different items that have the lowest hashes, and at least one.
  static Split of_items(const Text& text);

  std::vector<uint32_t> side(bool validation) const;
};

/// Each item's `item_hash`, in the text's order.
std::vector<int64_t> hash_items(const Text& text);

}  // namespace flashgrad::gpt::detail
