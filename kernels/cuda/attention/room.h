#pragma once

namespace flashgrad::detail::cuda::flash {

/// The shared memory that a block of the mma.sync kernels may take: 64 KiB, 99 KiB, or `roomy_shared_bytes`.
enum class Room : unsigned char { turing, usual, roomy };
inline constexpr int roomy_shared_bytes = 160 * 1024;

}  // namespace flashgrad::detail::cuda::flash
