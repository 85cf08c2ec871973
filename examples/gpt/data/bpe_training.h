// --tokenizer bpe:N: learning a byte-level BPE from a text.
#pragma once

#include "token_encoder.h"

namespace flashgrad::gpt::detail {

/// The N of --tokenizer bpe:N, or 0 for "characters". Throws with the choices.
int64_t bpe_size(const std::string& tokenizer);

/// The bytes that `train_bpe` may take: most of the memory, since it is done before a model or any tokens exist.
int64_t memory_for_bpe();

/// The 256 bytes, and then the commonest pair of neighbours within a word, again and again, up to `size` tokens or
/// until no pair occurs twice. It leaves out the parts (as for `for_each_part`) that are `held_out`. It throws as
/// soon as the different words that it has met would need more than `memory`.
BpeVocabulary train_bpe(const Text& text, int64_t size, const std::vector<int64_t>& cuts = {},
                        const std::vector<bool>& held_out = {}, int64_t memory = memory_for_bpe());

}  // namespace flashgrad::gpt::detail
