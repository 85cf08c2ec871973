// Runs that differ only in their seed, and how each such group stands against the first.
#pragma once

#include "runs.h"

namespace flashgrad::gpt::detail {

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
  other_windows,
  no_effect
};

struct Group {
  std::string label;  ///< as in "attention=gated"
  std::vector<const StoredRun*> runs;
  /// By seed, those that the figures stand on: the finished runs or, if there are none, those that were evaluated.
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
