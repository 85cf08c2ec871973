// Everything in a run that depends on the clock or on a signal.
#pragma once

#include <flashgrad/kernels/profiler.h>

#include <algorithm>
#include <chrono>

#include "../run.h"

namespace flashgrad::gpt::detail {

/// The time budget for all the evaluations' samples together. The final sample gets the same again.
inline double sample_allowance_s(double run_s) { return std::max(run_s / 20, 1.0); }

/// The minimum time budget for answers in the last evaluation of pairs or chats. They replace the final sample.
inline constexpr double closing_answers_s = 10;

/// Estimates a run's time from its speed so far, to fit the steps to --minutes and to show the time left.
class TimeFit {
 public:
  /// Until an evaluation has been timed, it is assumed to take `evaluation_in_steps` steps, and at most a quarter of
  /// the budget.
  TimeFit(double budget_s, double evaluation_in_steps)
      : budget_s_(budget_s), evaluation_in_steps_(evaluation_in_steps) {}

  void took_steps(int64_t count, double seconds) {
    // The first calls compile and autotune, so they are forgotten. After that, a moving average follows the machine's
    // load.
    const double kept = ++calls_ <= 3 ? 0 : 0.99;
    steps_ = kept * steps_ + static_cast<double>(count);
    seconds_ = kept * seconds_ + seconds;
  }
  /// `sample_s` is the part of it that went into the sample.
  void took_evaluation(double seconds, double sample_s = 0) {
    evaluation_s_ = seconds;
    sample_s_ = sample_s;
  }

  /// The last step that leaves time for a final evaluation. Empty until enough steps have been timed.
  std::optional<int64_t> last_step(int64_t step, double elapsed_s, int64_t eval_every) const {
    if (elapsed_s >= budget_s_) return step;
    if (calls_ <= 2 || seconds_ <= 0) return {};
    const double step_s = seconds_ / steps_;
    const double evaluation_s = evaluation_s_.value_or(std::min(evaluation_in_steps_ * step_s, budget_s_ / 4));
    const double left =
        (budget_s_ - elapsed_s - evaluation_s) / (step_s + evaluation_s / static_cast<double>(eval_every));
    return step + static_cast<int64_t>(std::clamp(left, 0.0, 1e11));
  }

  /// The time for these steps and evaluations, including their samples and the final one.
  std::optional<double> seconds_left(int64_t steps, int64_t evaluations, double elapsed_s) const {
    if (calls_ <= 1) return {};
    const double step_s = seconds_ / steps_;
    const double without_sample_s = evaluation_s_ ? *evaluation_s_ - sample_s_ : evaluation_in_steps_ * step_s;
    const double left = static_cast<double>(steps) * step_s + static_cast<double>(evaluations) * without_sample_s;
    // Until a sample has been timed, it is assumed to take ten steps. The final one takes three times as long.
    const double sample_s = evaluation_s_ ? sample_s_ : 10 * step_s;
    const double allowed = sample_allowance_s(elapsed_s + left);
    return left + std::min(static_cast<double>(evaluations) * sample_s, allowed) + std::min(3 * sample_s, allowed);
  }

 private:
  double budget_s_;
  double evaluation_in_steps_;
  std::optional<double> evaluation_s_;
  double sample_s_ = 0;
  int64_t calls_ = 0;
  double steps_ = 0;
  double seconds_ = 0;
};

using Clock = std::chrono::steady_clock;

/// A step that has been queued, and that the GPU may not have run yet.
struct QueuedStep {
  double lr = 0;
  Tensor loss;
  std::map<std::string, Tensor> auxiliary_losses;
};

/// Times the steps, and decides when to save, to stop early and to finish. All ranks reach the same decision.
class Pace {
 public:
  /// Under --minutes it changes the run's steps.
  Pace(CheckpointInfo& run, const RunOptions& options, RunObserver& observer, Device device, Clock::time_point began,
       int64_t val_sequences);

  /// How many steps to queue before synchronising: several on a GPU, but none past an evaluation, a save or a stop.
  int64_t begin_burst();
  /// Waits for the steps, and sums their losses over the ranks.
  std::vector<Metric> end_burst(const std::vector<QueuedStep>& burst);
  bool should_stop() const { return should_stop_; }
  bool should_save() const { return has_save_due_; }
  /// Whether a signal has arrived, even if the other ranks do not know yet.
  bool was_interrupted() const { return is_interrupted_; }

  /// Since the device was ready, summed over resumptions.
  double elapsed_s() const;
  std::optional<double> seconds_left() const;
  /// Calls `sample` with a function that returns true when its time is up, or after a signal.
  void time_sample(const std::function<void(const std::function<bool()>&)>& sample);

 private:
  int64_t burst_length() const;
  void agree_on_what_follows(int64_t step);
  bool is_interrupted();

  Settings& settings_;
  const Progress& progress_;
  const RunOptions& options_;
  RunObserver& observer_;
  Device device_;
  Clock::time_point began_;
  TimeFit fit_;
  int64_t first_step_ = progress_.step;
  double elapsed_before_s_ = progress_.elapsed_s;

  Clock::time_point burst_edge_;  ///< when the latest burst began, or else ended
  Clock::time_point saved_at_ = Clock::now();
  double sampled_s_ = 0;
  double latest_sample_s_ = 0;
  std::optional<Profiler> profiler_;
  bool is_interrupted_ = false;
  bool should_stop_ = false;
  bool has_save_due_ = false;
};

}  // namespace flashgrad::gpt::detail
