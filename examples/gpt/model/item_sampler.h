// Whole items, drawn many at a time. This header is not installed.
#pragma once

#include "../sampler.h"

namespace flashgrad::gpt::detail {

struct SampledItem {
  std::string text;          ///< with the prompt
  bool whole = true;         ///< false if the limit on tokens cut it, or an interruption
  int64_t hash = 0;          ///< the `item_hash` of the text as its tokens spell it
  size_t counted_bytes = 0;  ///< of its start that came from `first_tokens`, and not from the model
};

/// An endless list that the seed decides. An item's draws depend on its place in the list, not on how many are taken.
class ItemSampler {
 public:
  /// `first_tokens` counts how items begin, for a model that has no start token to predict that from.
  ItemSampler(const LanguageModel& model, const Tokenizer& tokenizer, std::string prompt, SampleOptions options,
              const Tensor& first_tokens = {});

  /// One batch of at most `count` items. Once `interrupted` returns true, they are cut where they stand.
  std::vector<SampledItem> next(int64_t count, const std::function<bool()>& interrupted = {});

 private:
  const LanguageModel& model_;
  const Tokenizer& tokenizer_;
  std::string prompt_;
  std::vector<int64_t> prompt_ids_;
  std::vector<float> first_logits_;
  SampleOptions options_;
  uint64_t drawn_ = 0;
};

/// Puts items one a line or, from the first batch in which one has a line end, with a line `---` between them.
class ItemJoiner {
 public:
  std::string join(std::span<const SampledItem> items);

 private:
  bool has_begun_ = false;
  bool has_lines_ = false;
};

/// What an item's tokens spell, without the space that the tokenizer puts before every text.
std::string item_text(const Tokenizer& tokenizer, std::span<const int64_t> ids);
/// Whether it is one of the items whose sorted `item_hash`es these are.
bool is_among(const SampledItem& item, const Tensor& hashes);

}  // namespace flashgrad::gpt::detail
