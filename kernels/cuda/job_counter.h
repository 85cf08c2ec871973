#pragma once

namespace flashgrad::detail::cuda {

/// A word on the device that a kernel finds at 0, and must leave at 0. Kernels run one after another, so they share it.
unsigned* job_counter();

}  // namespace flashgrad::detail::cuda
