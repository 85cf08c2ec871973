// A run's text, split for training and validation.
#pragma once

#include "../run.h"

namespace flashgrad::gpt::detail {

/// Token ids on the CPU, in the narrowest dtype that holds them.
struct Corpus {
  Tensor train;
  Tensor val;

  int64_t size() const { return train.numel() + val.numel(); }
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
  /// A tokenizer that knows every character of both. It keeps the ids of `pretrained`.
  Tokenizer vocabulary(const std::optional<Tokenizer>& pretrained) const;
  /// Without a validation text, the last tenth of the main one serves.
  Corpus encode(const Tokenizer& tokenizer) const;
  /// Throws, with the size found and the size needed, unless each part fills a window.
  void check_length(const Corpus& corpus, int64_t context, const Tokenizer& tokenizer) const;
};

/// Leaves out the run's own folder or its sweep's, and tells the observer of anything else that it skips.
Texts read_texts(const std::vector<std::string>& data, const std::vector<std::string>& val_data, TextOptions options,
                 const std::filesystem::path& run_folder, RunObserver& observer);

}  // namespace flashgrad::gpt::detail
