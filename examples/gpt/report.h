// Pages that show runs. Each is one file that loads nothing else.
#pragma once

#include "checkpoint.h"
#include "metrics.h"

namespace flashgrad::gpt {

/// Replaces report.html in `folder`. The attention maps are those of the model, which must be in eval mode, for the
/// first few tokens of `prompt`.
void write_report(const std::filesystem::path& folder, const Gpt& model, const Tokenizer& tokenizer,
                  const Settings& settings, const std::vector<Metric>& metrics, const std::vector<int64_t>& prompt);

/// Several runs, side by side.
class Comparison {
 public:
  /// Reads the runs' metrics, and the headers of their checkpoints. The runs may still be training.
  explicit Comparison(const std::vector<std::filesystem::path>& folders);

  /// The results and the settings that differ, as plain text in columns.
  std::string table() const;
  /// Empty, or why the losses cannot be set against one another.
  std::string caveat() const;
  /// The table and the curves.
  void write_page(const std::filesystem::path& file) const;

 private:
  struct Run {
    std::string name;
    CheckpointInfo info;
    std::vector<Metric> metrics;
  };

  /// The headings first, then a row for each run.
  std::vector<std::vector<std::string>> rows() const;

  std::vector<Run> runs_;
};

}  // namespace flashgrad::gpt
