// From a run's texts to its training and validation tokens. The split depends only on the characters, and not on the
// seed or the tokenizer.
#pragma once

#include <flashgrad/tensor/tensor.h>

#include <optional>

#include "dialogues.h"
#include "text.h"
#include "token_encoder.h"

namespace flashgrad::gpt::detail {

/// A text cut into parts, each for training or for validation.
struct Split {
  std::vector<int64_t> cuts;   ///< for `for_each_part`
  std::vector<bool> held_out;  ///< from training
  /// Held-out parts that are not used for validation either, since the training text repeats them. It may be empty.
  std::vector<bool> repeats{};
  int64_t block_length = 0;            ///< the length that `by_content` used
  std::vector<int64_t> item_hashes{};  ///< of each part, if the parts are items
  std::string rule{};                  ///< the --split that was used, which may be a fallback from the one asked for

  /// --split content: validation blocks start wherever a rolling hash of the last 64 characters is low. A cut by
  /// position would move when the text grows, and could separate a passage from its copy; this way a passage is on the
  /// same side in every copy and every later version of the text. It uses `block_length` if that is positive and gives
  /// a usable split. Empty if the text only repeats itself.
  static std::optional<Split> by_content(const Text& text, int64_t block_length);
  /// --split blocks: cuts the text into equal sections, and validates on the last tenth of each. There are
  /// sqrt(characters / 10) / 8 of them, from 1 to 1,000.
  static Split in_blocks(int64_t characters);
  /// Validates on the tenth of the distinct items with the lowest hashes, and at least one. So equal items stay on one
  /// side, whatever the seed or the files' order. Items in `trained` are skipped, unless all are in it.
  static Split of_items(std::vector<int64_t> hashes, const Tensor& trained);

  std::vector<uint32_t> side(bool validation) const;
};

/// Each item's `item_hash`, in the text's order. That of a pair or a chat leaves out its last answer, so equal inputs
/// stay on one side of a split.
std::vector<int64_t> hash_items(const Text& text);
/// The sorted union of `hashes` and `more`.
Tensor hash_set(std::vector<int64_t> hashes, const Tensor& more = {});

/// Gets something that the user should know, in one line.
using Notify = std::function<void(const std::string&)>;

/// --data, and any --val-data.
struct Texts {
  Text main;
  std::optional<Text> val;

  std::string name() const { return val ? main.name() + " or " + val->name() : main.name(); }
  /// Changes if either text does.
  std::string digest() const { return val ? main.fingerprint() + "+" + val->fingerprint() : main.fingerprint(); }
};

/// The items of a run, and of the runs that it was fine-tuned from. Each tensor is undefined if there are none.
struct KnownItems {
  Tensor all;      ///< the sorted `item_hash`es that count as copies
  Tensor trained;  ///< those of them that were trained on
  /// How many training items begin with each token, where no start token lets the model learn that.
  Tensor first_tokens;
};

/// Token ids on the CPU, in the narrowest dtype that holds them.
struct Corpus {
  Tokens train;
  Tokens val;
  KnownItems items{};
  /// Validation pairs or chats for the model to answer. They are shuffled, so any prefix is a fair sample.
  std::vector<Dialogue> questions{};

  int64_t size() const { return train.size() + val.size(); }
  /// This quantile of the training items' lengths, in tokens; 0 for a continuous text.
  int64_t item_length(double share) const;
  /// The length of the longest item that must not be split; 0 if there are none.
  int64_t whole_item_length() const;
};

/// Without --val-data, it holds out a tenth of the main text: of its items, or by --split `rule` and --split-block
/// `block_length`. "content" falls back to "last". `earlier` are the items that the source model has seen.
Split choose_split(const Texts& texts, const std::string& rule, int64_t block_length, const KnownItems& earlier);
/// The share of one text's validation part that also occurs in its training part.
double repeated_share(const Texts& texts, const Split& split);

/// It knows every character of both texts, and keeps the ids of `pretrained`. `bpe_tokens` is 0 for characters.
Tokenizer choose_tokenizer(const Texts& texts, const Split& split, int64_t bpe_tokens, const Tokenizer* pretrained);
Corpus encode_corpus(const Texts& texts, const Split& split, const Tokenizer& tokenizer, int64_t bpe_tokens,
                     const KnownItems& earlier, const Notify& notify);
/// Throws, with the size found and the size needed, unless both splits are long enough for the context, and every pair
/// or chat fits in it.
void check_length(const Texts& texts, const Corpus& corpus, int64_t context, const Tokenizer& tokenizer);

/// The text's items in order, each with the start and end tokens that the tokenizer calls for.
Tokens encode_items(const Tokenizer& tokenizer, const Text& text, const EncodeOptions& options = {});
/// The tokenizer's start and end tokens. For a model of a continuous text, those of a line.
ItemDelimiters delimiters_of(const Tokenizer& tokenizer);
/// An item as its tokens spell it, without the space that some tokenizers put before every text.
std::string without_prefix_space(const Tokenizer& tokenizer, std::string text);

}  // namespace flashgrad::gpt::detail
