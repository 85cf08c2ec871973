#include "schedule.h"

#include <cmath>
#include <numbers>

#include "../kernels/check.h"

namespace flashgrad::nn {
namespace {

/// `shape` falls from 1 to 0 as its argument goes from 0 to 1.
Schedule warm_up_and_decay(const ScheduleOptions& options, double (*shape)(double)) {
  detail::check(options.steps > 0 && options.warmup >= 0,
                "schedule: steps must be positive and warmup at least 0, not {} and {}", options.steps, options.warmup);
  detail::check(options.decay_share > 0 && options.decay_share <= 1,
                "schedule: decay_share must be above 0 and at most 1, not {}", options.decay_share);
  return [options, shape](int64_t step) {
    if (step < options.warmup) return static_cast<double>(step + 1) / static_cast<double>(options.warmup + 1);
    if (step >= options.steps) return options.final_factor;
    const double left = static_cast<double>(options.steps - step) / static_cast<double>(options.steps - options.warmup);
    return std::lerp(options.final_factor, 1.0, shape(1 - std::min(1.0, left / options.decay_share)));
  };
}

}  // namespace

Schedule cosine_schedule(const ScheduleOptions& options) {
  return warm_up_and_decay(options, [](double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; });
}

Schedule linear_schedule(const ScheduleOptions& options) {
  return warm_up_and_decay(options, [](double progress) { return 1 - progress; });
}

}  // namespace flashgrad::nn
