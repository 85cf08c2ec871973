// From a text to its ids, in parts that no token spans: its items, or the blocks between cuts.
#pragma once

#include "tokenizer.h"

namespace flashgrad::gpt::detail {

/// Where a vocabulary of characters has its end-of-text token.
inline constexpr char32_t no_character = 0xFFFFFFFF;
inline constexpr const char* end_of_text_name = "<|endoftext|>";

/// Gets the next characters of a part, and whether they are its last.
using PartVisitor = std::function<void(std::u32string_view characters, bool ends_part)>;

/// The parts are the text's items, or else what lies between `cuts`, which are rising positions of characters.
void for_each_part(const Text& text, const std::vector<int64_t>& cuts, const PartVisitor& visit);

struct EncodedParts {
  Tensor tokens;
  std::vector<int64_t> bounds;  ///< part i is from bounds[i] up to bounds[i + 1]
};

EncodedParts encode_parts(const Tokenizer& tokenizer, const Text& text, const std::vector<int64_t>& cuts = {},
                          const EncodeOptions& options = {});

/// What a text starts after: the start of a document, or else of a line or a word.
int64_t opening_token(const Tokenizer& tokenizer);
/// The token whose text this is, if there is one.
std::optional<int64_t> find_token(const Tokenizer& tokenizer, std::string_view text);

std::string unseen_message(const Text& text, const std::map<char32_t, int64_t>& unseen);

}  // namespace flashgrad::gpt::detail
