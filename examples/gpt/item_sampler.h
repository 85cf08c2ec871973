// Whole items, drawn many at a time. This header is not installed.
#pragma once

#include "sampler.h"

namespace flashgrad::gpt::detail {

struct SampledItem {
  std::string text;   ///< with the prompt
  bool whole = true;  ///< false if the limit on tokens cut it
};

/// An endless list that the seed decides. An item's draws depend on its place in the list, not on how many are taken.
class ItemSampler {
 public:
  ItemSampler(const LanguageModel& model, const Tokenizer& tokenizer, std::string prompt, SampleOptions options);

  std::vector<SampledItem> next(int64_t count);

 private:
  void draw(std::span<SampledItem> items);

  const LanguageModel& model_;
  const Tokenizer& tokenizer_;
  std::string prompt_;
  std::vector<int64_t> prompt_ids_;
  SampleOptions options_;
  uint64_t drawn_ = 0;
};

/// One a line, or with a line `---` between them if any has a line end.
std::string join_items(std::span<const SampledItem> items);
/// Whether the text is one of the items whose sorted `item_hash`es these are.
bool is_among(const std::string& text, const Tensor& hashes);

}  // namespace flashgrad::gpt::detail
