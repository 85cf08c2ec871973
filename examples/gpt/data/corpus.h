// From a run's texts to its tokens, split for training and validation.
#pragma once

#include "split.h"
#include "token_encoder.h"

namespace flashgrad::gpt::detail {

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

  int64_t size() const { return train.size() + val.size(); }
  /// The tokens that this share of the training items do not exceed; 0 for one text.
  int64_t item_length(double share) const;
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
/// Throws, with the size found and the size needed, unless each side fills the context.
void check_length(const Texts& texts, const Corpus& corpus, int64_t context, const Tokenizer& tokenizer);

/// The tokenizer's own, or for a model of one text, the start and the end of a line.
ItemMarks marks_of(const Tokenizer& tokenizer);
/// An item as its tokens spell it, without the space that some tokenizers put before every text.
std::string without_prefix_space(const Tokenizer& tokenizer, std::string text);

}  // namespace flashgrad::gpt::detail
