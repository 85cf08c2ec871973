// The page that shows a run. It is one file that loads nothing else.
#pragma once

#include "../checkpoint.h"
#include "../store/metrics.h"

namespace flashgrad::gpt {

/// Replaces report.html in `folder`. The attention maps are those of the model, which must be in eval mode, for the
/// first few tokens of the latest sample. People pass the page on, so it holds no path and none of their text.
void write_report(const std::filesystem::path& folder, const LanguageModel& model, const CheckpointInfo& run,
                  const std::vector<Metric>& all_metrics);

namespace detail {
/// As in "modern, layers 2, width 64, context 64, heads 2, causal attention".
std::string describe_model(const ModelConfig& config);
}  // namespace detail

}  // namespace flashgrad::gpt
