// How long a run will take, from how fast it has gone so far: to fit its steps to --minutes, and to tell what is left.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

namespace flashgrad::gpt::detail {

/// What the evaluations' samples may take together in a run of this length, and the closing sample again.
inline double sample_allowance_s(double run_s) { return std::max(run_s / 20, 1.0); }

class TimeFit {
 public:
  /// Until one has been timed, an evaluation is taken to last as long as `evaluation_in_steps` steps, or at most a
  /// quarter of the budget.
  TimeFit(double budget_s, double evaluation_in_steps)
      : budget_s_(budget_s), evaluation_in_steps_(evaluation_in_steps) {}

  void took_steps(int64_t count, double seconds) {
    // The first calls compile and tune, so they say little. Later ones fade, so that the fit follows the machine's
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

  /// The step at which to end, given that one evaluation is still to come after it. Empty while there is no telling.
  std::optional<int64_t> last_step(int64_t step, double elapsed_s, int64_t eval_every) const {
    if (elapsed_s >= budget_s_) return step;
    if (calls_ <= 2 || seconds_ <= 0) return {};
    const double step_s = seconds_ / steps_;
    const double evaluation_s = evaluation_s_.value_or(std::min(evaluation_in_steps_ * step_s, budget_s_ / 4));
    const double left =
        (budget_s_ - elapsed_s - evaluation_s) / (step_s + evaluation_s / static_cast<double>(eval_every));
    return step + static_cast<int64_t>(std::clamp(left, 0.0, 1e11));
  }

  /// For these steps and evaluations, with their samples and the closing one.
  std::optional<double> seconds_left(int64_t steps, int64_t evaluations, double elapsed_s) const {
    if (calls_ <= 1) return {};
    const double step_s = seconds_ / steps_;
    const double without_sample_s = evaluation_s_ ? *evaluation_s_ - sample_s_ : evaluation_in_steps_ * step_s;
    const double left = static_cast<double>(steps) * step_s + static_cast<double>(evaluations) * without_sample_s;
    // Until one has been timed, a sample is taken to last as long as ten steps. The closing one is three times as long.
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

}  // namespace flashgrad::gpt::detail
