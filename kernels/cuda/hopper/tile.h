// Hopper's tiles, which TMA moves, and their matmuls (wgmma), which a warpgroup starts and later waits for.
#pragma once

#include "../warp.h"

namespace flashgrad::detail::cuda {

inline constexpr int warpgroup_size = 4 * warp_size;
/// The side of the square that one copy moves, and the rows of a warpgroup's matmul.
inline constexpr int box_side = 64;

FG_DEVICE int thread_in_warpgroup() { return static_cast<int>(static_cast<unsigned>(thread_index()) % warpgroup_size); }
/// The first row of this warp's strip, within its warpgroup's matmul.
FG_DEVICE int strip_offset() { return thread_in_warpgroup() / warp_size * 16; }

/// Keeps the compiler from touching a matmul's registers on the wrong side of a fence or a wait.
template <class T, int N>
FG_DEVICE void pin(T (&registers)[N]) {
  FG_UNROLL
  for (T& value : registers) pin(value);
}

/// A strip rounded to 16 bits, which is already the layout of a left operand.
template <class Half, int Columns>
struct RoundedStrip {
  uint32_t fragments[Columns / 16][4];

  RoundedStrip() = default;
  FG_DEVICE explicit RoundedStrip(const float* strip, float factor = 1) {
    FG_UNROLL
    for (int i = 0; i < Columns / 4; ++i) {
      fragments[i / 4][i % 4] = pack_pair<Half>(factor * strip[2 * i], factor * strip[2 * i + 1]);
    }
  }

  FG_DEVICE float operator[](int e) const { return unpack_pair<Half>(fragments[e / 8][e / 2 % 4], e % 2); }
};

/// Where a tile begins in a tensor.
struct Origin {
  int batch, head, row, column = 0;
};

/// Panels of 64 columns. In a panel, the 16-byte chunk c of row r lies at chunk c ^ (r % 8): the 128-byte swizzle,
/// which TMA and the tensor cores both know.
template <class Half, int Rows, int Columns>
class alignas(1024) PanelTile {
 public:
  /// One thread starts the copy. What the tensor lacks arrives as zeros.
  FG_DEVICE void start_load(const TensorMap& map, Origin from, Barrier& done) {
    FG_UNROLL
    for (int panel = 0; panel < panels; ++panel) {
      FG_UNROLL
      for (int row = 0; row < Rows; row += box_side) {
        tensor_load(panels_[panel][row], map, from.column + panel * box_side, from.row + row, from.head, from.batch,
                    done);
      }
    }
  }

  /// One box of the first panel, as high as the map says, from `first_row` of the tile on.
  FG_DEVICE void start_load_box(int first_row, const TensorMap& map, Origin from, Barrier& done) {
    tensor_load(panels_[0][first_row], map, from.column, from.row + first_row, from.head, from.batch, done);
  }

  /// Prefetches into the L2 cache for a later `start_load`.
  FG_DEVICE static void prefetch(const TensorMap& map, Origin from) {
    FG_UNROLL
    for (int column = 0; column < Columns; column += box_side) {
      FG_UNROLL
      for (int row = 0; row < Rows; row += box_side) {
        tensor_prefetch(map, from.column + column, from.row + row, from.head, from.batch);
      }
    }
  }

  /// One thread starts to copy out `Width` columns of the 64 rows from `first_row` on.
  template <int Width = Columns>
  FG_DEVICE void start_store(int first_row, const TensorMap& map, Origin to, int first_panel = 0) const {
    FG_UNROLL
    for (int i = 0; i < Width / box_side; ++i) {
      tensor_store(panels_[first_panel + i][first_row], map, to.column + i * box_side, to.row + first_row, to.head,
                   to.batch);
    }
    bulk_commit();
  }

  /// A warpgroup writes its 64 rows. After a barrier, matmuls and stores may read them.
  template <int Width>
  FG_DEVICE void write(int first_row, const RoundedStrip<Half, Width>& strip, int first_panel = 0) {
    FG_UNROLL
    for (int i = 0; i < Width / 16; ++i)
      store_matrices(fragment_row(first_row, 4 * first_panel + i), strip.fragments[i]);
    fence_async_proxy();
  }

  FG_DEVICE RoundedStrip<Half, Columns> read(int first_row) {
    RoundedStrip<Half, Columns> strip;
    FG_UNROLL
    for (int i = 0; i < Columns / 16; ++i) load_matrices(strip.fragments[i], fragment_row(first_row, i));
    return strip;
  }

  /// The descriptor for elements 16 * step to 16 * step + 15 of a matmul's inner index, where that runs along the
  /// columns.
  FG_DEVICE uint64_t across(int step, int first_row = 0) const {
    return descriptor(panels_[0][first_row], step / 4 * panel_bytes + step % 4 * 32, 16);
  }
  /// The same where it runs down the rows.
  FG_DEVICE uint64_t down(int step, int first_panel = 0) const {
    return descriptor(panels_[first_panel], step * 16 * row_bytes, panel_bytes);
  }

 private:
  static constexpr int panels = Columns / box_side;
  static constexpr int row_bytes = 128;
  static constexpr int panel_bytes = Rows * row_bytes;

  /// The address that this lane supplies when its warp moves fragment i of its strip.
  FG_DEVICE Half* fragment_row(int first_row, int i) {
    const int lane = lane_index();
    const int chunk = i % 4 * 2 + lane / 16;
    return &panels_[i / 4][first_row + strip_offset() + lane % 16][(chunk ^ lane % 8) * 8];
  }

  /// Holds the start, the distances to the next panel and to the next 8 rows, all in units of 16 bytes, and the
  /// swizzle.
  FG_DEVICE static uint64_t descriptor(const void* base, uint32_t offset, uint32_t to_next_panel) {
    constexpr uint64_t to_next_rows = uint64_t{8} * row_bytes;
    constexpr uint64_t swizzle_128 = uint64_t{1} << 62;
    // The sum cannot carry, and in 32 bits the compiler knows that the upper word is a constant.
    const uint32_t lower = (shared_address(base) & 0x3FFFFU) / 16 + (offset / 16 | to_next_panel / 16 << 16);
    return lower | to_next_rows / 16 << 32 | swizzle_128;
  }

  Half panels_[panels][Rows][box_side];
};

/// d = (64 rows of a) b^T
template <class Half, int M, int N, int Depth>
FG_DEVICE void start_a_bt(float (&d)[N / 2], const PanelTile<Half, M, Depth>& a, int first_row,
                          const PanelTile<Half, N, Depth>& b) {
  wgmma_fence();
  FG_UNROLL
  for (int step = 0; step < Depth / 16; ++step) {
    wgmma<Half, false, false>(d, a.across(step, first_row), b.across(step), step > 0);
  }
  wgmma_commit();
}

/// d += a b
template <class Half, int Depth, int N>
FG_DEVICE void start_add_a_b(float (&d)[N / 2], RoundedStrip<Half, Depth>& a, const PanelTile<Half, Depth, N>& b) {
  pin(a.fragments);
  pin(d);
  wgmma_fence();
  FG_UNROLL
  for (int step = 0; step < Depth / 16; ++step) wgmma<Half, true>(d, a.fragments[step], b.down(step), true);
  wgmma_commit();
}

/// d = (one panel of a)^T (one panel of b)
template <class Half, int Depth, int M, int N>
FG_DEVICE void start_at_b(float (&d)[box_side / 2], const PanelTile<Half, Depth, M>& a, int a_panel,
                          const PanelTile<Half, Depth, N>& b, int b_panel) {
  wgmma_fence();
  FG_UNROLL
  for (int step = 0; step < Depth / 16; ++step) {
    wgmma<Half, true, true>(d, a.down(step, a_panel), b.down(step, b_panel), step > 0);
  }
  wgmma_commit();
}

/// Waits for all but the latest `Pending` matmuls, after which `results` may be used.
template <int Pending, class... Results>
FG_DEVICE void await_matmuls(Results&... results) {
  wgmma_wait<Pending>();
  (pin(results), ...);
}

}  // namespace flashgrad::detail::cuda
