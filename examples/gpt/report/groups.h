// Runs that differ only in their seed, and how each such group stands against the first.
#pragma once

#include <vector>

#include "../checkpoint.h"
#include "runs.h"

namespace flashgrad::gpt::detail {

struct Interval {
  double low = 0;
  double high = 0;
};

double mean_of(const std::vector<double>& values);
/// The sample's, of at least two values.
double deviation_of(const std::vector<double>& values);

/// The t that Student's distribution exceeds in size 5% of the time, for at least 1 degree of freedom.
double critical_t(double degrees);

// 95% intervals for the mean of `values` less that of `baseline`. Each needs at least two of both.
/// Student's, for values that correspond one to one.
Interval paired_interval(const std::vector<double>& values, const std::vector<double>& baseline);
/// Welch's, which lets the spreads differ.
Interval unpaired_interval(const std::vector<double>& values, const std::vector<double>& baseline);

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

/// Empty, or what keeps two runs' losses from being set against each other, as in "texts". Where a text's digest is
/// missing, its length and its vocabulary stand in for that.
std::string difference_in_data(const StoredRun& run, const StoredRun& other);

/// For runs on the same data: whether they were evaluated on the same windows, or else each on all of the validation
/// text or on as large a sample as a run takes by default.
bool have_like_windows(const StoredRun& run, const StoredRun& other);

/// For runs of one seed: whether the settings in which they differ made no difference to the training.
bool trained_alike(const StoredRun& run, const StoredRun& other);

}  // namespace flashgrad::gpt::detail
