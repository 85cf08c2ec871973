// A persistent bfloat16 matmul with a custom epilogue. A block takes one tile after another. It holds a finished tile
// in 16 bits, and stores it a panel at a time while the tensor cores multiply the next.
#pragma once

#include "bands.h"
#include "pipeline.h"

namespace flashgrad::detail::cuda {

inline constexpr int matmul_rows = consumers * box_side;
inline constexpr int matmul_panels = 4;
inline constexpr int matmul_columns = matmul_panels * box_side;
/// A warp moves its own rows of a panel, so an epilogue needs no barrier that is wider than a warp.
inline constexpr int warp_rows = 16;

using TileSums = float[matmul_columns / 2];
using RoundedPanel = RoundedStrip<BFloat16, box_side>;
using PanelBuffer = PanelTile<BFloat16, matmul_rows, box_side>;

/// A thread's share of a tile, in 16 bits.
template <class Half>
struct RoundedTile {
  RoundedStrip<Half, box_side> panels[matmul_panels];

  FG_DEVICE void round(const TileSums& sums) {
    FG_UNROLL
    for (int i = 0; i < matmul_panels; ++i) panels[i] = RoundedStrip<Half, box_side>(&sums[i * box_side / 2]);
  }
};

/// A consumer's warp, which has `warp_rows` rows of each tile.
struct MatmulWarp {
  PanelBuffer (&buffers)[2];
  Barrier& loaded;  ///< for an epilogue that reads a tensor
  int consumer;

  FG_DEVICE int first_row() const { return consumer * box_side + strip_offset(); }

  /// Stores a panel by way of a buffer that none of the latest `Pending` stores has used.
  template <int Pending>
  FG_DEVICE void send(const RoundedPanel& panel, int buffer, const TensorMap& map, Origin to) const {
    if (lane_index() == 0) bulk_wait_read<Pending>();
    sync_warp();
    buffers[buffer].write(consumer * box_side, panel);
    sync_warp();
    if (lane_index() == 0) buffers[buffer].start_store(first_row(), map, to);
  }
};

/// With `DownB`, the inner index runs down the rows of `b` in memory; otherwise `b` lies as a weight does in `linear`.
///
/// An `Epilogue` has the kernel's other arguments, and a type `Held` for a thread's share of a finished tile. Its
/// functions are called in this order:
///
///     prepare   as a tile's multiplication begins, while the tile before is still held;
///     hold      once that multiplication has ended;
///     send      for each of the held tile's panels.
///
/// The tensor cores would go idle while a whole panel is sent. So `send` works in a number of `slices`, and calls
/// `multiply_on` between them.
template <bool DownB, class Epilogue>
struct Matmul : HopperKernel {
  static constexpr unsigned stages = 4;

  struct Shared {
    PanelBuffer buffers[2];
    PanelTile<BFloat16, matmul_rows, box_side> a[stages];
    PanelTile<BFloat16, DownB ? box_side : matmul_columns, DownB ? matmul_columns : box_side> b[stages];
    Channel<stages> factors;
    Barrier loaded[consumer_threads / warp_size];

    FG_DEVICE void init() {
      factors.init();
      for (Barrier& barrier : loaded) barrier_init(barrier, 1);
    }
  };

  TensorMap a, b;
  Epilogue epilogue;
  Bands tiles;
  unsigned steps;
  const int* only_if;  ///< optional: the kernel does nothing if this flag is 0

  FG_DEVICE void operator()() const {
    if constexpr (hopper_target) {
      if (only_if == nullptr || *only_if != 0) run_roles(*this, 1);
    }
  }

  FG_DEVICE Origin origin_of(unsigned tile) const {
    const auto [row, column] = tiles[tile];
    return {0, 0, static_cast<int>(row) * matmul_rows, static_cast<int>(column) * matmul_columns};
  }

  FG_DEVICE void produce(Shared& shared) const {
    unsigned iter = 0;
    for (unsigned tile = block_index(); tile < tiles.jobs(); tile += block_count()) {
      const Origin origin = origin_of(tile);
      for (int depth = 0; depth < static_cast<int>(steps) * box_side; depth += box_side, ++iter) {
        Barrier& loaded = shared.factors.reserve(iter, sizeof shared.a[0] + sizeof shared.b[0]);
        shared.a[iter % stages].start_load(a, {0, 0, origin.row, depth}, loaded);
        shared.b[iter % stages].start_load(
            b, DownB ? Origin{0, 0, depth, origin.column} : Origin{0, 0, origin.column, depth}, loaded);
      }
    }
  }

  FG_DEVICE void consume(Shared& shared, int consumer) const {
    const MatmulWarp warp{shared.buffers, shared.loaded[warp_index() - warpgroup_size / warp_size], consumer};
    typename Epilogue::Held held = {};
    Origin held_tile = {};
    unsigned iter = 0;
    for (unsigned tile = block_index(); tile < tiles.jobs(); tile += block_count()) {
      const Origin origin = origin_of(tile);
      epilogue.prepare(held, warp, origin);
#if defined(__CUDACC__) && __CUDACC_VER_MAJOR__ < 13
      TileSums sums = {};
      pin(sums);  // or else CUDA 12's assembler makes each matmul wait for the one before
#else
      TileSums sums;
#endif
      const unsigned first_iter = iter;
      const auto multiply_up_to = [&](unsigned step) {
        FG_UNROLL_BY(1)
        for (; iter - first_iter < step; ++iter) start_step(shared, consumer, iter, iter != first_iter, sums);
      };
      if (first_iter > 0) {
        constexpr unsigned slices = matmul_panels * Epilogue::slices;
        unsigned slice = 0;
        const auto multiply_on = [&] { multiply_up_to(slice++ * steps / slices + 1); };
        FG_UNROLL
        for (int panel = 0; panel < matmul_panels; ++panel) {
          multiply_on();
          epilogue.send(held, warp, held_tile, panel, multiply_on);
        }
      }
      multiply_up_to(steps);
      await_matmuls<0>(sums);
      shared.factors.release(iter - 1);
      epilogue.hold(held, warp, origin, sums);
      held_tile = origin;
    }
    FG_UNROLL
    for (int panel = 0; panel < matmul_panels; ++panel) epilogue.send(held, warp, held_tile, panel, [] {});
    if (lane_index() == 0) bulk_wait_read();
  }

  /// With `add`, it also waits for the step before, and frees that one's buffers.
  FG_DEVICE static void start_step(Shared& shared, int consumer, unsigned iter, bool add, TileSums& sums) {
    const auto& left = shared.a[iter % stages];
    const auto& right = shared.b[iter % stages];
    shared.factors.await(iter);
    wgmma_fence();
    FG_UNROLL
    for (int part = 0; part < box_side / 16; ++part) {
      wgmma<BFloat16, false, DownB>(sums, left.across(part, consumer * box_side),
                                    DownB ? right.down(part) : right.across(part), add || part > 0);
    }
    wgmma_commit();
    await_matmuls<1>();
    if (add) shared.factors.release(iter - 1);
  }
};

/// Replaces the first or second half of a panel by value(e).
template <class Value>
FG_DEVICE void set_half(RoundedPanel& panel, int half, Value value) {
  FG_UNROLL
  for (int i = 8 * half; i < 8 * half + 8; ++i) {
    const float low = value(2 * i);
    uint32_t& pair = panel.fragments[i / 4][i % 4];
    pair = pack_pair<BFloat16>(low, value(2 * i + 1));
    pin(pair);  // computed now, and not where it is used
  }
}

FG_DEVICE Origin panel_of(Origin tile, int panel) { return {0, 0, tile.row, tile.column + panel * box_side}; }

}  // namespace flashgrad::detail::cuda
