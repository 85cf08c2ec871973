#pragma once

#include <cstdint>
#include <functional>

namespace flashgrad::nn {

/// The factor on the learning rate, given the number of steps already taken.
using Schedule = std::function<double(int64_t)>;

struct ScheduleOptions {
  int64_t steps = 1;
  int64_t warmup = 0;       ///< step i of these has the factor (i + 1) / (warmup + 1)
  double final_factor = 0;  ///< reached at `steps`, and kept afterwards
  double decay_share = 1;   ///< only this last fraction of the steps after warm-up decays; 1 means all of them
};

Schedule cosine_schedule(const ScheduleOptions& options);
Schedule linear_schedule(const ScheduleOptions& options);

}  // namespace flashgrad::nn
