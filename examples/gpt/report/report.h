// The pages that show a run and compare several. Each is one file that loads nothing else.
#pragma once

#include "../checkpoint.h"
#include "../store/metrics.h"
#include "runs.h"

namespace flashgrad::gpt {

/// Replaces report.html in `folder`. The attention maps are those of the model, which must be in eval mode, for the
/// first few tokens of the latest sample. People pass the page on, so it holds no path, and of their text only
/// the answers that --report-answers allows.
void write_report(const std::filesystem::path& folder, const LanguageModel& model, const CheckpointInfo& run,
                  const std::vector<Metric>& all_metrics);

/// Several runs side by side, and in groups that differ only in their seed.
class Comparison {
 public:
  explicit Comparison(const std::vector<std::filesystem::path>& folders)
      : runs_(detail::read_runs(folders)), groups_(detail::group_runs(runs_)) {}
  Comparison(const Comparison&) = delete;
  Comparison& operator=(const Comparison&) = delete;

  /// The runs, the groups and the verdicts, as plain text. Tables fit 80 columns, and each sentence is one line.
  std::string table() const;
  /// The same without the table of runs.
  std::string verdicts() const;
  /// The groups, as one line.
  std::string json() const;
  /// Empty, or why the losses cannot be compared, or may not be.
  std::string caveat() const;
  /// The tables and the curves, in one file that loads nothing else and holds no path.
  void write_page(const std::filesystem::path& file) const;

 private:
  std::vector<detail::StoredRun> runs_;
  std::vector<detail::Group> groups_;
};

}  // namespace flashgrad::gpt
