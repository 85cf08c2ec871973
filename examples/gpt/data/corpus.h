// From a run's texts to its tokens. Which tenth validates depends on the characters alone, not on the seed or the
// tokens.
#pragma once

#include <flashgrad/tensor/tensor.h>

#include <optional>

#include "dialogues.h"
#include "text.h"
#include "token_encoder.h"

namespace flashgrad::gpt::detail {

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
};

/// Each item's `item_hash`, in the text's order. That of a pair or a chat leaves out its last answer, so equal inputs
/// stay on one side of a split.
std::vector<int64_t> hash_items(const Text& text);
/// These and any `more`, sorted and each once.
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

/// Of a run's items, and those of the runs that it started from. Each is undefined if there are none.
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
  /// Some of the validation pairs or chats, for the model to answer. Any first few are a fair sample of them.
  std::vector<Dialogue> questions{};

  int64_t size() const { return train.size() + val.size(); }
  /// The tokens that this share of the training items do not exceed; 0 for one text.
  int64_t item_length(double share) const;
  /// The context that would cut none of the items that are to stay whole; 0 if there are none.
  int64_t whole_item_length() const;
};

/// Without a validation text, a tenth of the main one serves: of its items, or as `rule` and `block_length` say, which
/// are --split and --split-block. `earlier` are the items that the model has met.
Split choose_split(const Texts& texts, const std::string& rule, int64_t block_length, const KnownItems& earlier);
/// The share of one text's validation part that also occurs in its training part.
double repeated_share(const Texts& texts, const Split& split);

/// It knows every character of both texts, and keeps the ids of `pretrained`. `bpe_tokens` is 0 for characters.
Tokenizer choose_tokenizer(const Texts& texts, const Split& split, int64_t bpe_tokens, const Tokenizer* pretrained);
Corpus encode_corpus(const Texts& texts, const Split& split, const Tokenizer& tokenizer, int64_t bpe_tokens,
                     const KnownItems& earlier, const Notify& notify);
/// Throws, with the size found and the size needed, unless each side fills the context, and that holds each pair or
/// chat.
void check_length(const Texts& texts, const Corpus& corpus, int64_t context, const Tokenizer& tokenizer);

/// The text's items in their order, each between the marks that the tokenizer calls for.
Tokens encode_items(const Tokenizer& tokenizer, const Text& text, const EncodeOptions& options = {});
/// The tokenizer's own, or for a model of one text, the start and the end of a line.
ItemMarks marks_of(const Tokenizer& tokenizer);
/// An item as its tokens spell it, without the space that some tokenizers put before every text.
std::string without_prefix_space(const Tokenizer& tokenizer, std::string text);

}  // namespace flashgrad::gpt::detail
