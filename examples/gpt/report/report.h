// The page that shows a run. It is one file that loads nothing else.
#pragma once

#include "../checkpoint.h"
#include "../store/metrics.h"
#include "groups.h"
#include "html.h"

namespace flashgrad::gpt {

/// Replaces report.html in `folder`. The attention maps are those of the model, which must be in eval mode, for the
/// first few tokens of the latest sample. People pass the page on, so it holds no path and none of their text.
void write_report(const std::filesystem::path& folder, const LanguageModel& model, const CheckpointInfo& run,
                  const std::vector<Metric>& all_metrics);

namespace detail {
/// As in "modern, layers 2, width 64, context 64, heads 2, causal attention".
std::string describe_model(const ModelConfig& config);
}  // namespace detail

/// Several runs side by side, and in groups that differ only in their seed.
class Comparison {
 public:
  explicit Comparison(const std::vector<std::filesystem::path>& folders)
      : Comparison(detail::read_runs(folders), Read{}) {}
  Comparison(const Comparison&) = delete;
  Comparison& operator=(const Comparison&) = delete;

  /// The runs, the groups and the verdicts, as plain text.
  std::string table() const;
  /// The groups, as one line.
  std::string json() const;
  /// Empty, or why the losses cannot be set against one another, or may not be.
  std::string caveat() const;
  /// The tables and the curves, in one file that loads nothing else and holds no path.
  void write_page(const std::filesystem::path& file) const;

 private:
  struct Read {};
  Comparison(std::vector<detail::StoredRun> runs, Read /*tag*/)
      : runs_(std::move(runs)), groups_(detail::group_runs(runs_)) {}

  std::string page_body() const;
  // The headings come first.
  detail::Rows run_rows() const;
  detail::Rows group_rows() const;
  /// A sentence for each group but the first, and for whatever else a reader of the figures must know.
  std::vector<std::string> findings() const;

  std::vector<detail::StoredRun> runs_;
  std::vector<detail::Group> groups_;
};

}  // namespace flashgrad::gpt
