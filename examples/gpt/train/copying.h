// The sample of each evaluation, and how much of it the model has learned by heart.
#pragma once

#include "../data/corpus.h"

namespace flashgrad::gpt::detail {

/// Fills in the metric's sample and what it copies. Items are those that `sample --seed 0` writes. It ends early
/// once `interrupted` returns true.
void sample_into(Metric& metric, const LanguageModel& model, const CheckpointInfo& run, const Corpus& corpus,
                 const std::function<bool()>& interrupted);

/// The most ids in a row that `sample` shares with one of the passages.
int64_t longest_shared(std::span<const int64_t> sample, const Passages& passages);

}  // namespace flashgrad::gpt::detail
