// A thread block as the Executor of portable/linear_attention.h. Every function ends with a barrier.
#pragma once

#include "../../portable/linear_attention.h"
#include "../warp.h"

namespace flashgrad::detail::cuda {

inline constexpr int executor_threads = 256;
inline constexpr int executor_warps = executor_threads / warp_size;
/// The padding of each row, which spreads a column over the banks.
inline constexpr int executor_row_gap = 4;

/// An operand of a matmul, transposed or not.
template <class W>
struct Factor {
  const W* data;
  int row_stride, column_stride;

  template <bool Transposed>
  FG_DEVICE explicit Factor(recurrent::Grid<W, Transposed> grid)
      : data(grid.data), row_stride(Transposed ? 1 : grid.pitch), column_stride(Transposed ? grid.pitch : 1) {}
  FG_DEVICE W operator()(int i, int j) const { return data[i * row_stride + j * column_stride]; }
};

/// c = a b, or c += a b. Each thread takes 2 x 2 elements at a time, which halves its reads.
template <class W>
FG_DEVICE_CALL void executor_matmul(recurrent::Grid<W> c, Factor<W> a, Factor<W> b, int depth, bool adds) {
  const int down = c.rows / 2, across = c.columns / 2;
  for (int at = thread_index(); at < down * across; at += executor_threads) {
    const int i = at / across, j = at % across;
    W sums[4] = {};
    for (int n = 0; n < depth; ++n) {
      FG_UNROLL
      for (int e = 0; e < 4; ++e) sums[e] += a(i + e / 2 * down, n) * b(n, j + e % 2 * across);
    }
    FG_UNROLL
    for (int e = 0; e < 4; ++e) {
      W& to = c(i + e / 2 * down, j + e % 2 * across);
      to = adds ? to + sums[e] : sums[e];
    }
  }
}

template <class W>
class BlockExecutor {
 public:
  /// Grids that shared memory cannot hold go to `overflow`, the block's own global memory.
  FG_DEVICE BlockExecutor(int shared_elements, W* overflow) : shared_left_(shared_elements), overflow_(overflow) {}

  FG_DEVICE recurrent::Grid<W> take(int rows, int columns) {
    const int pitch = columns + executor_row_gap;
    const bool fits = rows * pitch <= shared_left_;
    const recurrent::Grid<W> grid{fits ? shared_ : overflow_, rows, columns, pitch};
    shared_ += fits ? rows * pitch : 0;
    shared_left_ -= fits ? rows * pitch : 0;
    overflow_ += fits ? 0 : rows * pitch;
    each(rows, columns, [=](int i, int j) { grid(i, j) = 0; });
    return grid;
  }

  /// A warp takes a row, and its lanes the columns.
  template <class F>
  static FG_DEVICE void each(int rows, int columns, F f) {
    FG_UNROLL_BY(1)
    for (int i = warp_index(); i < rows; i += executor_warps) {
      FG_UNROLL_BY(1)
      for (int j = lane_index(); j < columns; j += warp_size) f(i, j);
    }
    sync_block();
  }

  template <class F>
  static FG_DEVICE void down(int rows, int columns, F f) {
    if (const int j = thread_index(); j < columns) {
      FG_UNROLL_BY(1)
      for (int i = 0; i < rows; ++i) f(i, j);
    }
    sync_block();
  }

  template <class F, class Use>
  static FG_DEVICE void row_sums(int rows, int columns, F f, Use use) {
    FG_UNROLL_BY(1)
    for (int i = warp_index(); i < rows; i += executor_warps) {
      W sum = 0;
      FG_UNROLL_BY(1)
      for (int j = lane_index(); j < columns; j += warp_size) sum += f(i, j);
      for (int bit = 1; bit < warp_size; bit *= 2) sum += shuffle_xor(sum, bit);
      if (lane_index() == 0) use(i, sum);
    }
    sync_block();
  }

  /// A warp takes a few columns, and a lane one row of them. Once row m is finished, it is eliminated from those below.
  static FG_DEVICE void invert_unit_lower(recurrent::Grid<W> inverse, recurrent::Grid<W> below) {
    static_assert(recurrent::chunk == warp_size);
    constexpr int count = recurrent::chunk / executor_warps;
    const int i = lane_index(), first = warp_index() * count;
    W row[count];
    FG_UNROLL
    for (int c = 0; c < count; ++c) row[c] = i == first + c ? 1 : 0;
    FG_UNROLL_BY(1)
    for (int m = first; m + 1 < recurrent::chunk; ++m) {
      FG_UNROLL
      for (W& element : row) element -= below(i, m) * shuffle(element, m);
    }
    FG_UNROLL
    for (int c = 0; c < count; ++c) inverse(i, first + c) = row[c];
    sync_block();
  }

  template <class A, class B>
  static FG_DEVICE void multiply(recurrent::Grid<W> c, A a, B b, bool adds = false) {
    executor_matmul(c, Factor<W>(a), Factor<W>(b), b.rows, adds);
    sync_block();
  }
  template <class A, class B>
  static FG_DEVICE void add_matmul(recurrent::Grid<W> c, A a, B b) {
    multiply(c, a, b, true);
  }

 private:
  W* shared_ = &shared_memory<W>();
  int shared_left_;
  W* overflow_;
};

}  // namespace flashgrad::detail::cuda
