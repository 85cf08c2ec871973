// The backward pass on mma.sync tensor cores. A warp owns some keys and computes its scores transposed, so that the
// weights and their gradients are left operands for dV and dK without leaving its registers. Only dQ, which sums over
// the keys of all warps, needs a trip through shared memory.
#pragma once

#include "shared_budget.h"
#include "strip.h"
#include "tile.h"

namespace flashgrad::detail::cuda::flash {

/// A block owns `keys()` keys, and takes `rows` queries a step.
struct BackwardShape {
  int size;
  int warps;
  int strips;  ///< of keys, for each warp
  int rows;
  int stages;  ///< buffers for the queries

  FG_PORTABLE constexpr int keys() const { return warps * strips * 16; }
  /// Registers hold at most 128 columns of dK and dV, so two blocks share a wider head.
  FG_PORTABLE constexpr int parts() const { return ceil_div(size, 128); }
  /// After these comes a GradientTable for each warp, if captured tensors need gradients.
  FG_PORTABLE constexpr int shared_bytes() const {
    return 4 * keys() * size + stages * rows * (4 * size + 8) + 2 * keys() * rows + 16;
  }
};

FG_PORTABLE constexpr BackwardShape backward_shape(int size, SharedBudget budget) {
  // With no asynchronous copies, a second stage would gain nothing.
  if (budget == SharedBudget::turing) {
    if (size == 32) return {size, 4, 2, 32, 1};
    return {size, size == 64 ? 8 : 4, 1, 32, 1};
  }
  const bool large = budget == SharedBudget::large;
  if (size <= 64) return {size, 4, 2, 32, 2};
  if (size == 128) return large ? BackwardShape{size, 8, 1, 64, 2} : BackwardShape{size, 8, 1, 32, 1};
  return large ? BackwardShape{size, 4, 1, 32, 2} : BackwardShape{size, 4, 1, 16, 1};
}

/// dq_sum holds blocks of 16 x 16 in the order of a warp's registers, so that each atomic addition of a warp touches
/// one cache line. This is where the block at a row (counted over all heads) and a column begins.
FG_DEVICE int64_t dq_block_offset(int64_t row, int column, int size) { return row * size + 16 * column; }

template <class Cores, int Size, SharedBudget Budget, class Variant>
struct TensorCoreBackward : KernelOf<backward_shape(Size, Budget).warps * warp_size> {
  using Half = typename Cores::Half;
  static constexpr int warps = backward_shape(Size, Budget).warps;
  static constexpr int strips = backward_shape(Size, Budget).strips;
  static constexpr int rows = backward_shape(Size, Budget).rows;
  static constexpr int stages = backward_shape(Size, Budget).stages;
  static constexpr int keys = backward_shape(Size, Budget).keys();
  static constexpr int parts = backward_shape(Size, Budget).parts();
  static constexpr int columns = Size / parts;

  struct Queries {
    SharedTile<Cores, rows, Size> q, dout;
    RowValues<rows> shift, delta;
  };
  struct Shared {
    SharedTile<Cores, keys, Size> k, v;
    SharedTile<Cores, keys, rows> grads;
    Queries queries[stages];
    DropoutStream random;
  };
  static_assert(sizeof(Shared) == backward_shape(Size, Budget).shared_bytes());

  Problem p;

  FG_DEVICE void operator()() const {
    auto& shared = shared_memory<Shared>();
    const KeyBlock block = KeyBlock::at(p, block_index() / parts);
    const int first_column = block_index() % parts * columns;
    const int warp_key = shuffle(warp_index(), 0) * strips * 16;
    CapturedGradients<Variant> captured(p, reinterpret_cast<GradientTable<float>*>(&shared + 1) + warp_index());

    for (int first_key = block.split * keys; first_key < p.keys; first_key += p.splits * keys) {
      start_load(shared.k, p.k.from<Half>(block.batch, block.kv_head, first_key));
      start_load(shared.v, p.v.from<Half>(block.batch, block.kv_head, first_key));
      Cores::commit_copies();
      float dk[strips][columns / 2] = {};
      float dv[strips][columns / 2] = {};

      for (int member = 0; member < p.group; ++member) {
        const Head<Variant> head{p, block.batch, block.kv_head * p.group + member};
        TileWalk<Variant, Along::rows> walk(head, {0, rows, first_key, keys});
        Step step = walk.next();
        if (step) start_load(shared.queries[0], head, step.first);
        if (p.dropout.active() && thread_index() == 0) shared.random = head.dropout_stream();

        for (int stage = 0; step; stage ^= stages - 1) {
          Cores::await_copies();
          sync_block();  // this step's queries are here, and nobody still reads the last step's `grads`
          const Queries& now = shared.queries[stage];
          const Step next = walk.next();
          if (stages == 2 && next) start_load(shared.queries[stage ^ (stages - 1)], head, next.first);

          float weights[strips][rows / 2] = {};
          float grads[strips][rows / 2] = {};
          multiply_add<Cores, Size>(weights, shared.k.from(warp_key), now.q.transposed());
          multiply_add<Cores, Size>(grads, shared.v.from(warp_key), now.dout.transposed());
          FG_UNROLL
          for (int s = 0; s < strips; ++s) {
            if constexpr (!Variant::has_score) restore_weights(weights[s], p, now.shift);
            differentiate_strip(weights[s], grads[s], head, {step.first, first_key + warp_key + 16 * s}, {step.partial},
                                p.dropout.active(), shared.random, now.shift, now.delta, captured, first_column == 0);
          }
          captured.end_tile();
          const RegisterTile<Half, strips, rows> rounded_weights(weights);
          const RegisterTile<Half, strips, rows> rounded_grads(grads);
          shared.grads.write(warp_key, rounded_grads);
          multiply_add<Cores, rows>(dv, rounded_weights, now.dout.from(0, first_column));
          multiply_add<Cores, rows>(dk, rounded_grads, now.q.from(0, first_column));

          sync_block();  // `grads` is whole, and nobody still reads this step's queries
          if (stages == 1 && next) start_load(shared.queries[0], head, next.first);
          float* dq = static_cast<float*>(p.dq_sum) + block.split * p.slice_stride;
          add_to_dq(shared, dq + dq_block_offset(head.index() * p.padded_queries + step.first, first_column, Size),
                    first_column);
          step = next;
        }
      }

      Cores::await_copies();
      sync_block();  // nobody still reads K or V, or copies into them
      const int key = first_key + warp_key;
      store(dk, p.single_scale, shared.k, p.dk.from<Half>(block.batch, block.kv_head, key, first_column));
      store(dv, p.single_dropout_scale, shared.v, p.dv.from<Half>(block.batch, block.kv_head, key, first_column));
      sync_block();  // they are free for the next keys
    }
    captured.finish();
  }

  template <int Rows>
  FG_DEVICE static void start_load(SharedTile<Cores, Rows, Size>& tile, Slab<Half> from) {
    tile.template start_load<warps * warp_size>(from);
  }

  FG_DEVICE void start_load(Queries& to, const Head<Variant>& head, int first_row) const {
    start_load(to.q, p.q.from<Half>(head.batch, head.head, first_row));
    start_load(to.dout, p.dout.from<Half>(head.batch, head.head, first_row));
    if (const int i = 4 * thread_index(); i < rows) {
      const int64_t row = head.index() * p.padded_queries + first_row + i;
      Cores::start_copy(&to.shift.at[i], static_cast<float*>(p.shift) + row, true);
      Cores::start_copy(&to.delta.at[i], static_cast<float*>(p.delta) + row, true);
    }
    Cores::commit_copies();
  }

  /// The warps cut a step's share of dQ into pieces that are as square as they can be.
  FG_DEVICE static void add_to_dq(const Shared& shared, float* dq, int first_column) {
    constexpr int piece_rows = rows >= 32 && rows * columns >= 2 * 16 * 16 * warps ? 32 : 16;
    constexpr int piece_columns = rows * columns / warps / piece_rows;
    const int row = warp_index() % (rows / piece_rows) * piece_rows;
    const int column = warp_index() / (rows / piece_rows) * piece_columns;
    float piece[piece_rows / 16][piece_columns / 2] = {};
    multiply_add<Cores, keys>(piece, shared.grads.transposed(row), shared.k.from(0, first_column + column));
    dq += dq_block_offset(row, column, Size) + lane_index();
    FG_UNROLL
    for (int s = 0; s < piece_rows / 16; ++s) {
      FG_UNROLL
      for (int e = 0; e < piece_columns / 2; ++e) atomic_add(dq + (16 * s * Size + warp_size * e), piece[s][e]);
    }
  }

  FG_DEVICE static void store(float (&gradient)[strips][columns / 2], float factor,
                              SharedTile<Cores, keys, Size>& through, Slab<Half> to) {
    const float factors[2] = {factor, factor};
    FG_UNROLL
    for (int s = 0; s < strips; ++s) scale_rows(gradient[s], factors);
    through.store_through(warp_index() * strips * 16, RegisterTile<Half, strips, columns>(gradient), to);
  }
};

}  // namespace flashgrad::detail::cuda::flash
