// 16-bit tiles in shared memory and in registers, and their matmul on mma.sync tensor cores.
#pragma once

#include "../tensor_cores.h"
#include "problem.h"

namespace flashgrad::detail::cuda::flash {

/// Eight elements: what one asynchronous copy moves, and one row of an ldmatrix matrix.
using Chunk = Aligned<uint32_t, 4>;

/// A thread's share of 16 x 16 elements of an operand.
struct Fragment {
  uint32_t pair[4];
};

/// Strips, rounded to 16 bits. An accumulator already has the layout of a left operand, so no shuffle is needed.
template <class Half, int Strips, int Columns>
struct RegisterTile {
  Fragment fragments[Strips][Columns / 16];

  FG_DEVICE explicit RegisterTile(const float (&strips)[Strips][Columns / 2]) {
    FG_UNROLL
    for (int s = 0; s < Strips; ++s) {
      FG_UNROLL
      for (int i = 0; i < Columns / 4; ++i) {
        fragments[s][i / 4].pair[i % 4] = pack_pair<Half>(strips[s][2 * i], strips[s][2 * i + 1]);
      }
    }
  }

  FG_DEVICE Fragment left(int row, int column) const { return fragments[row / 16][column / 16]; }
};

/// Rows of Columns elements are stored in order, but the chunks of each row are shuffled ("swizzled"). The same chunk
/// of eight successive rows then lies in eight different groups of banks, and ldmatrix reads them at once.
///
/// This is where a chunk of the block at (row, column) lies, where `row` is a multiple of 8 and column / 8 has no bit
/// in common with `chunk_within`. Only the last two arguments vary by lane.
template <int Columns>
struct Swizzled {
  unsigned of_lane;  ///< takes only a few values, which stay in registers
  int of_block;      ///< a constant

  FG_DEVICE Swizzled(int row, int column, unsigned row_within, unsigned chunk_within) {
    constexpr int row_chunks = Columns / 8;
    constexpr int shuffled = smaller(row_chunks, 8);  // the banks span 8 chunks; shorter rows share a span
    of_lane = (row_within * row_chunks + (chunk_within ^ (row_within / (8 / shuffled) % shuffled))) ^ (column >> 3 & 7);
    of_block = row * row_chunks + (column >> 6) * 8;
  }

  FG_DEVICE Chunk* in(Chunk* tile) const { return tile + of_lane + of_block; }
};

/// Part of a shared tile, as an operand.
template <int Columns, bool Transposed>
struct TileOperand {
  const Chunk* first_row;
  int first_column;

  FG_DEVICE Fragment left(int row, int column) const { return load<true>(row, column); }
  FG_DEVICE Fragment right(int row, int column) const { return load<false>(row, column); }

  /// mma wants the four 8 x 8 matrices of an operand in column order, and a right operand's each transposed.
  template <bool Left>
  FG_DEVICE Fragment load(int row, int column) const {
    const int lane = lane_index();
    const auto at = Transposed ? Swizzled<Columns>(column, first_column + row, lane / 16 * 8 + lane % 8, lane / 8 % 2)
                               : Swizzled<Columns>(row, first_column + column, lane % 16, lane / 16);
    Fragment fragment;
    if constexpr (Left == Transposed) {
      load_matrices_transposed(fragment.pair, first_row + at.of_lane, 16 * at.of_block);
    } else {
      load_matrices(fragment.pair, first_row + at.of_lane, 16 * at.of_block);
    }
    return fragment;
  }
};

template <class Cores, int Rows, int Columns>
class SharedTile {
 public:
  using Half = typename Cores::Half;

  FG_DEVICE TileOperand<Columns, false> from(int row = 0, int column = 0) const {
    return {chunks_ + row * row_chunks, column};
  }
  /// The transpose of the columns from `column` on.
  FG_DEVICE TileOperand<Columns, true> transposed(int column = 0) const { return {chunks_, column}; }

  /// The block starts to copy a tile, with zeros for the rows and columns that the tensor lacks.
  template <int Threads>
  FG_DEVICE void start_load(Slab<Half> from) {
    constexpr int rows_a_pass = Threads / row_chunks;
    static_assert(Rows % rows_a_pass == 0);
    const auto thread = static_cast<unsigned>(fresh_thread_index());
    const auto first = static_cast<int>(thread / row_chunks);
    const auto chunk = static_cast<int>(thread % row_chunks);
    const int rows_left = 8 * chunk < from.columns ? from.rows - first : 0;
    const Half* source = from.row(first) + 8 * chunk;
    // Turing's copies pass through registers, of which wide heads leave few.
    FG_UNROLL_BY((Cores::is_turing && Columns == 128 ? 2 : Rows))
    for (int row = 0; row < Rows; row += rows_a_pass, source += rows_a_pass * from.stride) {
      Cores::start_copy(Swizzled<Columns>(row / 8 * 8, 0, first + row % 8, chunk).in(chunks_), source, row < rows_left);
    }
  }

  /// A warp writes its strips, from `first_row` on.
  template <int Strips, int Width>
  FG_DEVICE void write(int first_row, const RegisterTile<Half, Strips, Width>& from) {
    const int lane = fresh_lane_index();
    FG_UNROLL
    for (int row = 0; row < 16 * Strips; row += 16) {
      FG_UNROLL
      for (int i = 0; i < Width / 4; ++i) {
        const int column = i / 4 * 16;
        Chunk* chunk = Swizzled<Columns>(row + i % 2 * 8, column + i / 2 % 2 * 8, lane / 4, 0)
                           .in(chunks_ + first_row * row_chunks);
        chunk->at[lane % 4] = from.left(row, column).pair[i % 4];
      }
    }
  }

  /// A warp stores its strips to global memory. They pass through its rows of this tile, so that it writes whole
  /// chunks.
  template <int Strips, int Width>
  FG_DEVICE void store_through(int first_row, const RegisterTile<Half, Strips, Width>& strips, Slab<Half> to) {
    write(first_row, strips);
    sync_warp();
    constexpr int width_chunks = Width / 8;
    const int chunk = lane_index() % width_chunks;
    const int rows = 8 * chunk < to.columns ? smaller(to.rows, 16 * Strips) : 0;
    for (int row = lane_index() / width_chunks; row < rows; row += warp_size / width_chunks) {
      reinterpret_cast<Chunk*>(to.row(row))[chunk] =
          *Swizzled<Columns>(0, 0, row, chunk).in(chunks_ + first_row * row_chunks);
    }
  }

 private:
  static constexpr int row_chunks = Columns / 8;
  Chunk chunks_[Rows * row_chunks];
};

/// A warp adds a b to its strips. The operands' shared dimension is Depth.
template <class Cores, int Depth, int Strips, int N, class Left, class Right>
FG_DEVICE void multiply_add(float (&strips)[Strips][N], const Left& a, const Right& b) {
  using Eight = float[4];  // a thread's share of eight columns
  // Unrolled further, Turing's wide heads spill. An operand in registers is never that deep.
  constexpr int unrolled = Depth / (Cores::is_turing && Depth >= 64 ? Depth / 32 : 1);
  FG_UNROLL_BY(1)
  for (int first = 0; first < Depth; first += unrolled) {
    FG_UNROLL
    for (int step = 0; step < unrolled; step += 16) {
      const int depth = first + step;
      Fragment left[Strips];
      FG_UNROLL
      for (int s = 0; s < Strips; ++s) left[s] = a.left(16 * s, depth);
      FG_UNROLL
      for (int e = 0; e < N; e += 8) {
        const Fragment right = b.right(depth, 2 * e);
        FG_UNROLL
        for (int s = 0; s < Strips; ++s) {
          Cores::multiply_add(reinterpret_cast<Eight&>(strips[s][e]), left[s].pair, right.pair[0], right.pair[1]);
          Cores::multiply_add(reinterpret_cast<Eight&>(strips[s][e + 4]), left[s].pair, right.pair[2], right.pair[3]);
        }
      }
    }
  }
}

}  // namespace flashgrad::detail::cuda::flash
