// Fits a run's steps to --minutes, from how fast it has gone so far.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

namespace flashgrad::gpt::detail {

class TimeFit {
 public:
  /// Until one has been timed, an evaluation is taken to last as long as `evaluation_in_steps` steps, or at most a
  /// quarter of the budget.
  TimeFit(double budget_s, double evaluation_in_steps)
      : budget_s_(budget_s), evaluation_in_steps_(evaluation_in_steps) {}

  void took_steps(int64_t count, double seconds) {
    // The first calls compile and tune, so they say little. Later ones fade, so that the fit follows the machine's
    // load.
    if (++calls_ <= 2) return;
    steps_ = 0.99 * steps_ + static_cast<double>(count);
    seconds_ = 0.99 * seconds_ + seconds;
  }
  void took_evaluation(double seconds) { evaluation_s_ = seconds; }

  /// The step at which to end, given that one evaluation is still to come after it. Empty while there is no telling.
  std::optional<int64_t> last_step(int64_t step, double elapsed_s, int64_t eval_every) const {
    if (elapsed_s >= budget_s_) return step;
    if (seconds_ <= 0) return {};
    const double step_s = seconds_ / steps_;
    const double evaluation_s = evaluation_s_.value_or(std::min(evaluation_in_steps_ * step_s, budget_s_ / 4));
    const double left =
        (budget_s_ - elapsed_s - evaluation_s) / (step_s + evaluation_s / static_cast<double>(eval_every));
    return step + static_cast<int64_t>(std::clamp(left, 0.0, 1e11));
  }

 private:
  double budget_s_;
  double evaluation_in_steps_;
  std::optional<double> evaluation_s_;
  int64_t calls_ = 0;
  double steps_ = 0;
  double seconds_ = 0;
};

}  // namespace flashgrad::gpt::detail
