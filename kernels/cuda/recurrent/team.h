// A block as the team of portable/linear_attention.h. Every function ends with a barrier.
#pragma once

#include "../../portable/linear_attention.h"
#include "../tensor_cores.h"
#include "../warp.h"

namespace flashgrad::detail::cuda {

inline constexpr int team_threads = 256;
inline constexpr int team_warps = team_threads / warp_size;
/// Rows are longer than their columns by this, which spreads a column over the banks.
inline constexpr int team_row_gap = 4;

/// A factor of a product, whether or not it is transposed.
template <class W>
struct Factor {
  const W* data;
  int row_stride, column_stride;

  template <bool Transposed>
  FG_DEVICE explicit Factor(recurrent::Grid<W, Transposed> grid)
      : data(grid.data), row_stride(Transposed ? 1 : grid.pitch), column_stride(Transposed ? grid.pitch : 1) {}
  FG_DEVICE W operator()(int i, int j) const { return data[i * row_stride + j * column_stride]; }
};

/// Each thread takes 2 x 2 elements at a time, which halves its reads.
struct PlainProducts {
  template <class W>
  static FG_DEVICE_CALL void run(recurrent::Grid<W> c, Factor<W> a, Factor<W> b, int depth, bool adds) {
    const int down = c.rows / 2, across = c.columns / 2;
    for (int at = thread_index(); at < down * across; at += team_threads) {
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
};

/// A thread's share of 16 terms along a row of a left factor, or down a column of a right one, in 16 bits. Four
/// neighbouring lanes hold them all.
template <class Half>
struct RoundedTerms {
  /// float16 ends at 65,504, which a state soon passes. So its terms are counted in a power of two that brings the
  /// largest to about 2^14. bfloat16 has the range of float32.
  static constexpr bool has_unit = same_type<Half, Float16>;
  uint32_t near, far;  ///< two pairs, 8 apart
  float unit = 1;

  template <class Term>
  FG_DEVICE explicit RoundedTerms(Term term) {
    float terms[4] = {term(0), term(1), term(8), term(9)};
    if constexpr (has_unit) {
      constexpr int fraction_bits = 23, bias = 127, largest_exponent = 14;
      float largest = 0x1p-112F;  // keeps the unit normal
      FG_UNROLL
      for (const float each : terms) largest = FG_LIBM(fmaxf)(largest, FG_LIBM(fabsf)(each));
      FG_UNROLL
      for (int bit = 1; bit < 4; bit *= 2) largest = FG_LIBM(fmaxf)(largest, shuffle_xor(largest, bit));
      const uint32_t exponent = (bit_cast<uint32_t>(largest) >> fraction_bits) - largest_exponent;
      unit = bit_cast<float>(exponent << fraction_bits);
      FG_UNROLL
      for (float& each : terms) each *= bit_cast<float>((2 * bias - exponent) << fraction_bits);
    }
    near = pack_pair<Half>(terms[0], terms[1]);
    far = pack_pair<Half>(terms[2], terms[3]);
  }
};

/// Each warp takes 16 x 16 elements at a time. Factors are rounded to 16 bits as they are read, and sums stay float32.
template <class Cores>
struct TensorCoreProducts {
  using Terms = RoundedTerms<typename Cores::Half>;

  static FG_DEVICE_CALL void run(recurrent::Grid<float> c, Factor<float> a, Factor<float> b, int depth, bool adds) {
    const int across = c.columns / 16;
    for (int tile = warp_index(); tile < c.rows / 16 * across; tile += team_warps) {
      const int row = tile / across * 16 + strip_row(0), column = tile % across * 16;
      float sums[2][4] = {};
      for (int n = 0; n < depth; n += 16) {
        const int m = n + strip_column(0);
        const Terms upper([&](int at) { return a(row, m + at); }), lower([&](int at) { return a(row + 8, m + at); });
        FG_UNROLL
        for (int half = 0; half < 2; ++half) {
          multiply_add(sums[half], upper, lower,
                       Terms([&](int at) { return b(m + at, column + 8 * half + strip_row(0)); }));
        }
      }
      FG_UNROLL
      for (int e = 0; e < 8; ++e) {
        float& to = c(row + 8 * half_of(e), column + strip_column(e));
        to = adds ? to + sums[e / 4][e % 4] : sums[e / 4][e % 4];
      }
    }
  }

  static FG_DEVICE void multiply_add(float (&sums)[4], const Terms& upper, const Terms& lower, const Terms& right) {
    // A left operand is laid out as a strip is.
    const uint32_t left[4] = {upper.near, lower.near, upper.far, lower.far};
    if constexpr (Terms::has_unit) {
      float products[4] = {};
      Cores::multiply_add(products, left, right.near, right.far);
      // Lanes 4 j to 4 j + 3 have read column j.
      const float units[2] = {shuffle(right.unit, 4 * strip_column(0)), shuffle(right.unit, 4 * strip_column(1))};
      FG_UNROLL
      for (int e = 0; e < 4; ++e) sums[e] += products[e] * (e < 2 ? upper : lower).unit * units[e % 2];
    } else {
      Cores::multiply_add(sums, left, right.near, right.far);
    }
  }
};

template <class W, class Products>
class BlockTeam {
 public:
  /// Grids that shared memory cannot hold go to `overflow`, the block's own global memory.
  FG_DEVICE BlockTeam(int shared_elements, W* overflow) : shared_left_(shared_elements), overflow_(overflow) {}

  FG_DEVICE recurrent::Grid<W> take(int rows, int columns) {
    const int pitch = columns + team_row_gap;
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
    for (int i = warp_index(); i < rows; i += team_warps) {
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
    for (int i = warp_index(); i < rows; i += team_warps) {
      W sum = 0;
      FG_UNROLL_BY(1)
      for (int j = lane_index(); j < columns; j += warp_size) sum += f(i, j);
      for (int bit = 1; bit < warp_size; bit *= 2) sum += shuffle_xor(sum, bit);
      if (lane_index() == 0) use(i, sum);
    }
    sync_block();
  }

  /// A warp takes a few columns, and a lane one row of them. Once row m is finished, it is taken from those below.
  static FG_DEVICE void invert_unit_lower(recurrent::Grid<W> inverse, recurrent::Grid<W> below) {
    static_assert(recurrent::chunk == warp_size);
    constexpr int count = recurrent::chunk / team_warps;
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
    Products::run(c, Factor<W>(a), Factor<W>(b), b.rows, adds);
    sync_block();
  }
  template <class A, class B>
  static FG_DEVICE void add_product(recurrent::Grid<W> c, A a, B b) {
    multiply(c, a, b, true);
  }

 private:
  W* shared_ = &shared_memory<W>();
  int shared_left_;
  W* overflow_;
};

}  // namespace flashgrad::detail::cuda
