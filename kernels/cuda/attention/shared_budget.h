#pragma once

namespace flashgrad::detail::cuda::flash {

/// The shared memory that a block of the mma.sync kernels may take: 64 KiB, 99 KiB, or `large_shared_bytes`.
enum class SharedBudget : unsigned char { turing, usual, large };
inline constexpr int large_shared_bytes = 160 * 1024;

}  // namespace flashgrad::detail::cuda::flash
