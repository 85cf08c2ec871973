#pragma once

namespace flashgrad::detail::cuda {

inline constexpr int job_counters = 2048;

/// The first of `job_counters` words on the device, which a kernel finds at 0 and must leave at 0. Kernels run one
/// after another, so they share them.
unsigned* job_counter();

}  // namespace flashgrad::detail::cuda
