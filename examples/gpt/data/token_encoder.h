// From a text to its ids, in parts that no token spans: its items, or the blocks between cuts.
#pragma once

#include "bpe.h"
#include "tokenizer.h"
#include "tokens.h"

namespace flashgrad::gpt::detail {

/// Stands for the end-of-text token in a vocabulary of characters.
inline constexpr char32_t no_character = 0xFFFFFFFF;
inline constexpr const char* end_of_text_name = "<|endoftext|>";

/// Encodes one text, chunk by chunk. The tokenizer must outlive it.
class TokenEncoder {
 public:
  TokenEncoder(const Tokenizer& tokenizer, bool is_bytes, const EncodeOptions& options);

  /// Valid until the next call.
  std::span<const int32_t> ids_of(std::u32string_view characters, bool ends_part);

 private:
  void fill_table(const std::u32string& vocabulary, const std::string& replacement);

  bool is_bytes_;
  std::vector<int32_t> table_;  ///< by character; its last entry serves all beyond it
  std::optional<BpeEncoder::Stream> bpe_stream_;
  std::vector<int32_t> ids_;
};

/// Throws if the text has characters that the tokenizer lacks, unless the options replace them.
void check_seen(const Tokenizer& tokenizer, const Text& text, const EncodeOptions& options);

/// Gets the next characters of a part, and whether they are its last.
using PartVisitor = std::function<void(std::u32string_view characters, bool ends_part)>;

/// The parts are the text's items, or else what lies between `cuts`, which are rising positions of characters.
void for_each_part(const Text& text, const std::vector<int64_t>& cuts, const PartVisitor& visit);

Tokens encode_parts(const Tokenizer& tokenizer, const Text& text, const std::vector<int64_t>& cuts = {},
                    const EncodeOptions& options = {});

/// The token that stands for an empty prompt: the start or end token, or else a line end or a space.
int64_t opening_token(const Tokenizer& tokenizer);
/// The token whose text this is, if there is one.
std::optional<int64_t> find_token(const Tokenizer& tokenizer, std::string_view text);

std::string unseen_message(const Text& text, const std::map<char32_t, int64_t>& unseen);

/// The N of --tokenizer bpe:N, or 0 for "characters". Throws with the choices.
int64_t bpe_size(const std::string& tokenizer);

/// The bytes that `train_bpe` may take: most of the memory, since it is done before a model or any tokens exist.
int64_t memory_for_bpe();

/// Starts from the 256 bytes, and repeatedly merges the commonest adjacent pair within words, up to `size` tokens or
/// until no pair occurs twice. It skips the parts (as for `for_each_part`) that are `held_out`. It throws as soon as
/// the distinct words would need more than `memory`.
BpeVocabulary train_bpe(const Text& text, int64_t size, const std::vector<int64_t>& cuts = {},
                        const std::vector<bool>& held_out = {}, int64_t memory = memory_for_bpe());

}  // namespace flashgrad::gpt::detail
