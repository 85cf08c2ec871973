// A run's text, split for training and validation.
#pragma once

#include "../run.h"
#include "split.h"

namespace flashgrad::gpt::detail {

/// Token ids on the CPU, in the narrowest dtype that holds them.
struct Corpus {
  Passages train;
  Passages val;
  Tensor item_hashes{};  ///< of all different items in --data, sorted

  int64_t size() const { return train.size() + val.size(); }
  /// The tokens that this share of the training items do not exceed; 0 for one text.
  int64_t item_length(double share) const;
};

struct Texts {
  Text main;
  std::optional<Text> val;

  std::string name() const { return val ? main.name() + " or " + val->name() : main.name(); }
  /// Changes if either text does.
  std::string digest() const { return val ? main.fingerprint() + "+" + val->fingerprint() : main.fingerprint(); }
  /// By path. Empty past 10,000 files, as each checkpoint holds them.
  std::map<std::string, std::string> file_fingerprints() const;
  /// As in "; new: a.txt; changed: b.txt". Empty if that is not known.
  std::string differences_from(const std::map<std::string, std::string>& fingerprints) const;
  /// The tokenizer for these settings. It knows every character of both texts, and keeps the ids of `pretrained`.
  Tokenizer vocabulary(const Settings& settings, const std::optional<Tokenizer>& pretrained) const;
  /// Without a validation text, a tenth of the main one serves: of its items, or as --split says.
  Corpus encode(const Tokenizer& tokenizer, const Settings& settings, RunObserver& observer) const;
  /// Throws, with the size found and the size needed, unless each part fills a window.
  void check_length(const Corpus& corpus, int64_t context, const Tokenizer& tokenizer) const;

 private:
  /// Of the main text; with a validation text, all of it trains.
  Split split(const Settings& settings) const;
};

/// The tokenizer's own, or for a model of one text, the start and the end of a line.
ItemMarks marks_of(const Tokenizer& tokenizer);

/// Leaves out the run's own folder or its sweep's, and tells the observer of anything else that it skips.
Texts read_texts(const std::vector<std::string>& data, const std::vector<std::string>& val_data, TextOptions options,
                 const std::filesystem::path& run_folder, RunObserver& observer);

}  // namespace flashgrad::gpt::detail
