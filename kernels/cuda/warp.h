// A thread's place in its warp, and in a tensor-core matmul.
#pragma once

#include "platform.h"

namespace flashgrad::detail::cuda {

FG_DEVICE int lane_index() { return static_cast<int>(static_cast<unsigned>(thread_index()) % warp_size); }
FG_DEVICE int warp_index() { return static_cast<int>(static_cast<unsigned>(thread_index()) / warp_size); }
/// The same values, by way of a shuffle that the compiler cannot see through. What is computed from them inside a loop
/// stays there, and holds no registers between its uses. The whole warp calls these.
FG_DEVICE int fresh_thread_index() { return shuffle_xor(thread_index(), 0); }
FG_DEVICE int fresh_lane_index() { return fresh_thread_index() & (warp_size - 1); }

// A "strip" is 16 rows of a matmul's accumulator, spread over a warp: each thread has a float[columns / 2]. mma.sync
// and wgmma lay it out alike.

/// A thread's elements lie in two rows, 8 apart. This says which of them holds element e.
FG_DEVICE constexpr int half_of(int e) { return e / 2 % 2; }
FG_DEVICE int strip_row(int e) { return lane_index() / 4 + half_of(e) * 8; }
FG_DEVICE constexpr int column_offset(int e) { return e / 4 * 8 + e % 2; }
FG_DEVICE int strip_column(int e) { return lane_index() % 4 * 2 + column_offset(e); }

}  // namespace flashgrad::detail::cuda
