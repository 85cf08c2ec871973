// What a stored run achieved, and the settings that it was trained with.
#pragma once

#include "../checkpoint.h"
#include "../store/metrics.h"

namespace flashgrad::gpt::detail {

/// A run's results so far, as the report and the comparison print them. A dash stands for what is not known yet.
struct Results {
  explicit Results(const std::vector<Metric>& metrics);

  std::string steps = "0";
  std::string time = "-";
  std::string tokens_per_s = "-";  ///< the median, which the first steps and pauses do not sway
  std::string train_loss = "-";    ///< the mean of the latest steps, since one batch's is noisy
  std::string val_loss = "-";      ///< the latest
  std::string best_val_loss = "-";
  std::string best_step = "-";
  std::string right_share = "-";  ///< of a model of pairs' answers, at that step

  // Two of them as numbers.
  std::optional<double> lowest_val_loss;
  std::optional<double> median_speed;
};

struct RunSettings {
  RunSettings() = default;
  /// From the run's newest checkpoint and, if it has one, an older one.
  RunSettings(const CheckpointInfo& newest, const std::optional<CheckpointInfo>& older);

  /// Each setting's name, with its first value and then its changes, as in "0.001, 1 after step 99".
  std::vector<std::pair<std::string, std::string>> values;
  /// Those that came after the first step and can change a result.
  std::vector<SettingChange> changes;
};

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
  bool in_bits_per_byte = false;  ///< its losses, instead of nats per token
  /// The best validation loss among the evaluations that count, which are fewer if a run of the same length was
  /// evaluated less often.
  std::optional<double> judged_loss;
};

/// A sweep's folder stands for its runs, and a folder that is named twice counts once. If the runs' tokenizers differ,
/// their losses become bits per byte.
std::vector<StoredRun> read_runs(const std::vector<std::filesystem::path>& folders);

/// Each setting in which the runs differ, with its value in each; "-" where a run's model lacks it.
std::vector<std::pair<std::string, std::vector<std::string>>> differing_settings(
    const std::vector<const StoredRun*>& runs);

bool have_same_tokens(const Tokenizer& a, const Tokenizer& b);
/// Whether both started from the same weights, or both from none.
bool have_same_source(const StoredRun& run, const StoredRun& other);

/// For each path, its last name, or as few of its last names as tell it from the other paths.
std::vector<std::string> short_names(const std::vector<std::filesystem::path>& paths);

struct Interval {
  double low = 0;
  double high = 0;
};

/// The t that Student's distribution exceeds in size 5% of the time, for at least 1 degree of freedom.
double critical_t(double degrees);

enum class Verdict : unsigned char {
  baseline,
  better,
  worse,
  within_noise,
  too_few_seeds,
  unfinished,
  other_data,
  other_sequences,
  no_effect
};

struct Group {
  std::string label;  ///< as in "attention=gated"
  std::vector<const StoredRun*> runs;
  /// By seed, those that the figures come from: the finished runs or, if there are none, those that were evaluated.
  std::vector<const StoredRun*> counted;

  std::optional<double> tokens_per_s;  ///< the mean of the runs' medians
  // Of the judged losses. The difference is from the first group's mean.
  std::optional<double> mean;
  std::optional<double> stddev;
  std::optional<double> difference;
  std::optional<Interval> interval;
  bool paired = false;
  Verdict verdict = Verdict::baseline;
  /// An earlier group whose settings differ, and whose runs are the same training.
  std::optional<size_t> repeats;
};

/// In the order of their first runs. They point into `runs`.
std::vector<Group> group_runs(const std::vector<StoredRun>& runs);

/// Empty, or a sentence on why the runs' losses cannot be compared, or may not be.
std::string data_caveat(const std::vector<StoredRun>& runs);

}  // namespace flashgrad::gpt::detail
