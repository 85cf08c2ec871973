// What `sweep` shows while it runs: one bar for all of its runs, and a line for each that has ended.
#pragma once

#include <set>

#include "../train/sweep.h"
#include "display.h"

namespace flashgrad::gpt::cli {

class SweepDisplay : public Display, public detail::SweepObserver {
 public:
  void run_begins(const std::filesystem::path& folder, size_t number, size_t count) override;
  void run_ended(const std::optional<RunResult>& result) override;

  /// Leaves out a note that an earlier run has given, even with other figures in it.
  void notice(const std::string& message) override;
  void started(const RunOutline& outline) override;
  void stepped(const Metric& metric, int64_t steps) override;

 private:
  /// As in "run 2 of 9".
  std::string position() const;
  std::string describe(const std::optional<RunResult>& result) const;

  std::set<std::string> notes_;
  size_t count_ = 0;
  // Of the current run.
  size_t number_ = 0;
  std::string name_;
  std::optional<int64_t> first_step_;  ///< empty until it starts to train
  // Of the runs that have been trained from start to end, to tell the time that is left.
  double trained_s_ = 0;
  int64_t trained_runs_ = 0;
};

}  // namespace flashgrad::gpt::cli
