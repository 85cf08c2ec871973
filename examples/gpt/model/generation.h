// The loop under every way of sampling: one prompt, continued in several rows at once.
#pragma once

#include "../sampler.h"

namespace flashgrad::gpt::detail {

/// At least one id, with the tokenizer's start of a text.
std::vector<int64_t> prompt_ids(const LanguageModel& model, const Tokenizer& tokenizer, std::string_view prompt);

struct RowsToGenerate {
  std::vector<int64_t> prompt;
  std::vector<uint64_t> seeds;  ///< one for each row
  std::optional<int64_t> never_first{};
  std::vector<float> first_logits{};  ///< what the first token is drawn from, if the prompt is empty
};

/// `sink` gets each new token, and returns whether that row goes on. The options' seed and stops are not used.
void generate_rows(const LanguageModel& model, RowsToGenerate request, const SampleOptions& options,
                   const std::function<bool(size_t row, int64_t id)>& sink);

}  // namespace flashgrad::gpt::detail
