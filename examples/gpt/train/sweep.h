// Many runs from one command: each combination of some settings, with each of several seeds.
#pragma once

#include "plan.h"

namespace flashgrad::gpt::detail {

struct GridRun {
  std::string name;  ///< for its folder, as in "attention=gated,seed=2"
  Overrides overrides;
};

/// For each combination of the varied values, in the order given, its run with each seed. A custom setting is left out
/// of the runs whose model lacks it; `source` is the model that they start from, if any.
std::vector<std::vector<GridRun>> make_grid(const Overrides& shared, const std::vector<std::string>& vary,
                                            int64_t seeds, const std::optional<ModelConfig>& source);

struct SweepOptions {
  /// What the runs share. Its folder holds theirs. With `resume`, whatever is left out comes from the sweep's record.
  RunOptions run;
  std::vector<std::string> vary;  ///< each as in "lr=0.01,0.02"
  std::optional<int64_t> seeds;
};

struct SweepResult {
  /// Those of the first combination, then those of the next.
  std::vector<std::filesystem::path> folders;
  int64_t seeds = 0;
  bool stopped = false;
  bool all_diverged = false;
  bool kept_earlier_sweep = false;  ///< it ended before any run had saved, and so has replaced nothing
  std::filesystem::path folder;     ///< where the sweep is, which may have been renamed meanwhile
};

/// How a program follows a sweep from run to run.
class SweepObserver {
 public:
  virtual ~SweepObserver() = default;

  /// `number` counts from 1 up to `count`.
  virtual void run_begins(const std::filesystem::path& folder, size_t number, size_t count) = 0;
  /// `result` is empty if the run has diverged.
  virtual void run_ended(const std::optional<RunResult>& result) = 0;
};

/// Checks every combination, and then trains the runs that have neither finished nor diverged. Every rank calls it.
SweepResult sweep(const SweepOptions& options, const Observers& observers, SweepObserver& follower);

}  // namespace flashgrad::gpt::detail
