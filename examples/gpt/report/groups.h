// Runs that differ only in their seed, and how each such group stands against the first.
#pragma once

#include "../checkpoint.h"
#include "results.h"
#include "run_settings.h"
#include "statistics.h"

namespace flashgrad::gpt::detail {

struct StoredRun {
  /// Reads the metrics and a checkpoint's header. The run may still be training, and its model's code is not needed.
  explicit StoredRun(const std::filesystem::path& folder);

  std::string name;
  CheckpointInfo info;
  RunSettings settings;
  int64_t parameters = 0;
  std::vector<Metric> metrics;
  Results results;
  bool finished = false;
  bool in_bits_per_byte = false;  ///< its losses, instead of nats a token
  /// The best validation loss among the evaluations that count, which are fewer if a like run was evaluated less often.
  std::optional<double> judged_loss;
};

/// A sweep's folder stands for its runs, and a folder that is named twice counts once. If the runs' tokenizers differ,
/// their losses become bits a byte.
std::vector<StoredRun> read_runs(const std::vector<std::filesystem::path>& folders);

/// Each setting in which the runs differ, with its value in each; "-" where a run's model lacks it.
std::vector<std::pair<std::string, std::vector<std::string>>> differing_settings(
    const std::vector<const StoredRun*>& runs);

enum class Verdict : unsigned char {
  baseline,
  better,
  worse,
  within_noise,
  too_few_seeds,
  unfinished,
  other_data,
  other_windows,
  no_effect
};

struct Group {
  std::string label;  ///< as in "attention=gated"
  std::vector<const StoredRun*> runs;
  /// By seed, those that the figures stand on: the finished runs or, if there are none, those that were evaluated.
  std::vector<const StoredRun*> counted;

  // Of the judged losses. The difference is from the first group's mean.
  std::optional<double> mean;
  std::optional<double> deviation;
  std::optional<double> difference;
  std::optional<Interval> interval;
  bool paired = false;
  Verdict verdict = Verdict::baseline;
  /// An earlier group whose settings differ, and whose runs are the same training.
  std::optional<size_t> repeats;
};

/// In the order of their first runs. They point into `runs`.
std::vector<Group> group_runs(const std::vector<StoredRun>& runs);

}  // namespace flashgrad::gpt::detail
