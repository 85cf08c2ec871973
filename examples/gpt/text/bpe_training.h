// --tokenizer bpe:N: learning a byte-level BPE from a text.
#pragma once

#include "token_encoder.h"

namespace flashgrad::gpt::detail {

/// The N of --tokenizer bpe:N, or 0 for "characters". Throws with the choices.
int64_t bpe_size(const std::string& tokenizer);

/// The 256 bytes, and then the commonest pair of neighbours within a word, again and again, up to `size` tokens or
/// until no pair occurs twice. It leaves out the parts (as for `for_each_part`) that are `held_out`.
BpeVocabulary train_bpe(const Text& text, int64_t size, const std::vector<int64_t>& cuts = {},
                        const std::vector<bool>& held_out = {});

}  // namespace flashgrad::gpt::detail
