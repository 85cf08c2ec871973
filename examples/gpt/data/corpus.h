// A run's text, split for training and validation.
#pragma once

#include "../train/inputs.h"
#include "split.h"

namespace flashgrad::gpt::detail {

/// Token ids on the CPU, in the narrowest dtype that holds them.
struct Corpus {
  Passages train;
  Passages val;
  KnownItems items{};

  int64_t size() const { return train.size() + val.size(); }
  /// The tokens that this share of the training items do not exceed; 0 for one text.
  int64_t item_length(double share) const;
};

/// Without a validation text, a tenth of the main one serves: of its items, or as --split says. `earlier` are the items
/// that the model has met. Under --split content, `settings` gets the rule and the length that were taken.
Split choose_split(const Texts& texts, Settings& settings, const KnownItems& earlier);
/// The share of one text's validation part that also occurs in its training part.
double repeated_share(const Texts& texts, const Split& split);

/// The tokenizer for these settings. It knows every character of both texts, and keeps the ids of `pretrained`.
Tokenizer choose_tokenizer(const Texts& texts, const Split& split, const Settings& settings,
                           const Tokenizer* pretrained);
Corpus encode_corpus(const Texts& texts, const Split& split, const Tokenizer& tokenizer, const Settings& settings,
                     const KnownItems& earlier, RunObserver& observer);
/// Throws, with the size found and the size needed, unless each part fills a window.
void check_length(const Texts& texts, const Corpus& corpus, int64_t context, const Tokenizer& tokenizer);

/// The tokenizer's own, or for a model of one text, the start and the end of a line.
ItemMarks marks_of(const Tokenizer& tokenizer);

}  // namespace flashgrad::gpt::detail
