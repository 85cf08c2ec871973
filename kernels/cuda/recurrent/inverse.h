// The inverse of 1 + erases, a triangular matrix with ones on its diagonal. Its sums cancel when keys are alike, so it
// is computed with 16 bits of precision, and rounded only at the end.
#pragma once

#include "fragments.h"

namespace flashgrad::detail::cuda::chunked {

/// A fragment with 16 binary digits, as the sum of two in bfloat16.
struct Split {
  Left<BFloat16> high, low;

  FG_DEVICE explicit Split(const Accumulator& x) : high(rounded<BFloat16>(x)) {
    low = rounded<BFloat16>(each_element([&](int e) { return x[e] - high[e]; }));
  }
};

/// In shared memory. Each warp stores its strip up to the diagonal, and then all call `invert`.
class alignas(16) UnitLowerMatrix {
 public:
  FG_DEVICE void store(int row, int column, const Accumulator& x) {
    FG_UNROLL
    for (int e = 0; e < 8; ++e) at_[16 * row + strip_row(e)][16 * column + strip_column(e)] = x[e];
  }

  /// Calls use(column, fragment) for the warp's strip of the inverse, from the diagonal to the left.
  template <class Use>
  FG_DEVICE void invert(Use use) {
    const int strip = own_strip();
    sync_warp();
    invert_diagonal(16 * strip);
    sync_block();

    // Substitution by fragments, in inverse (1 + erases) = 1.
    Accumulator rest[strips];
    FG_UNROLL
    for (int c = 0; c < strips; ++c) {
      rest[c] = each_element([&](int e) { return c == strip && strip_row(e) == strip_column(e) ? 1.0F : 0.0F; });
    }
    FG_UNROLL
    for (int c = strips - 1; c >= 0; --c) {
      if (c > strip) continue;
      Accumulator solved;
      add_matmul_with(solved, Split(rest[c]), c, c);
      use(c, solved);
      const Split negated(each_element([&](int e) { return -solved[e]; }));
      FG_UNROLL
      for (int earlier = 0; earlier < c; ++earlier) add_matmul_with(rest[earlier], negated, c, earlier);
    }
  }

 private:
  /// Replaces a fragment on the diagonal by its own inverse. A lane takes a column.
  FG_DEVICE void invert_diagonal(int first) {
    const int j = lane_index() % 16;
    float column[16];
    FG_UNROLL
    for (int i = 0; i < 16; ++i) {
      column[i] = i == j ? 1 : 0;
      FG_UNROLL
      for (int m = 0; m < i; ++m) column[i] -= at_[first + i][first + m] * column[m];
    }
    sync_warp();
    if (lane_index() >= 16) return;
    FG_UNROLL
    for (int i = 0; i < 16; ++i) at_[first + i][first + j] = column[i];
  }

  /// c += a times fragment (row, column)
  FG_DEVICE void add_matmul_with(Accumulator& c, const Split& a, int row, int column) const {
    const Split b(each_element([&](int e) { return at_[16 * row + strip_column(e)][16 * column + strip_row(e)]; }));
    add_matmul(c, a.low, b.high.transposed());
    add_matmul(c, a.high, b.low.transposed());
    add_matmul(c, a.high, b.high.transposed());
  }

  float at_[tile_size][tile_size + 4];  // the gap spreads a column over the banks
};

}  // namespace flashgrad::detail::cuda::chunked
