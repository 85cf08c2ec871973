// Flash attention's forward pass, written to be read. docs/derivations.md explains it under the same names.
//
// Each phase divides its elements among the threads in its own way, so a thread reads what others wrote. A barrier
// either stops a read from coming too early, or stops a write from destroying what a slower thread still needs.
//
//   barrier     without it
//   F1          the matmul would read rows that are not loaded yet
//   F2          a warp would take a row's maximum before the row is complete
//   sync_warp   lane 0 could replace top(i) before another lane has read the old one
//   F3          `out` would be updated with dot products in place of weights, or with the last tile's `decay`
//   F4          a fast thread would load the next v over the one that a slow thread is reading
//   F5          a block with no key to visit has passed no barrier, and could read `total` before it is cleared
#pragma once

#include "head.h"
#include "matrix.h"

namespace flashgrad::detail::cuda::flash {

/// A block owns `tile` queries of one head, and walks over the keys `tile` at a time. `tile` is at most 32.
template <class T, class Variant>
struct SimpleForward : KernelOf<simple_threads> {
  using Real = Wide<T>;

  Problem p;
  int tile;

  FG_PORTABLE static int shared_elements(int tile, int size, int value_size) {
    return tile * (2 * padded_columns(size) + 2 * padded_columns(value_size) + padded_columns(tile) + 3);
  }

  FG_DEVICE void operator()() const {
    const auto block = QueryBlock<Variant>::at(p, block_index(), tile);
    const Head<Variant> head = block.head;
    const int first_row = block.first_row;
    const DropoutStream random = head.dropout_stream();
    const Real scale = static_cast<Real>(p.scale);
    const Real minus_infinity = -math::infinity<Real>();

    SharedMatrices<Real> shared{tile};
    const auto q = shared.take(p.q.columns);
    const auto k = shared.take(p.k.columns);
    const auto v = shared.take(p.v.columns);
    const auto out = shared.take(p.v.columns);  // the weighted sum of values so far, not yet divided by `total`
    const auto weights = shared.take(tile);     // holds the scaled dot products first
    const auto top = shared.take(1);            // each row's highest score so far
    const auto total = shared.take(1);          // each row's sum of exp(score - top) so far
    const auto decay = shared.take(1);          // what a new `top` does to the sums so far

    q.load(p.q.from<T>(head.batch, head.head, first_row));
    out.fill(0);
    top.fill(minus_infinity);
    total.fill(0);

    TileWalk<Variant, Along::keys> walk(head, {first_row, tile, 0, tile});
    while (const Step step = walk.next()) {
      const int first_key = step.first;
      k.load(p.k.from<T>(head.batch, head.kv_head(), first_key));
      v.load(p.v.from<T>(head.batch, head.kv_head(), first_key));
      sync_block();  // F1: the tiles are loaded

      multiply(q, k.transposed(), [&](int i, int j, Real dot) { weights(i, j) = scale * dot; });
      sync_block();  // F2: every dot product is there

      // The online softmax. A warp takes a row, and a lane takes one of its keys.
      for (int i = warp_index(); i < tile; i += simple_warps) {
        const int j = lane_index();
        const int row = first_row + i;
        const int key = first_key + j;
        const bool attends = j < tile && (!step.partial || head.attends(row, key));
        const Real score = attends ? head.score(weights(i, j), row, key) : minus_infinity;

        const Real old_top = top(i);
        const Real new_top = larger(old_top, max_over_lanes(score));
        const Real shift = new_top == minus_infinity ? 0 : new_top;  // infinity minus infinity would be NaN
        const Real weight = math::exp(score - shift);
        const Real added = sum_over_lanes(weight);
        const bool dropped = p.dropout.active() && !p.dropout.keeps(random.score(row, key));
        if (j < tile) weights(i, j) = dropped ? 0 : weight;
        sync_warp();  // every lane has read top(i)
        if (j == 0) {
          top(i) = new_top;
          decay(i) = math::exp(old_top - shift);
          total(i) = decay(i) * total(i) + added;
        }
      }
      sync_block();  // F3: every weight and decay is there

      multiply(weights, v, [&](int i, int c, Real sum) { out(i, c) = decay(i) * out(i, c) + sum; });
      sync_block();  // F4: nobody still reads this step's tiles
    }
    sync_block();  // F5: the first values are there, even if the loop never ran

    const Slab<T> result = p.out.from<T>(head.batch, head.head, first_row);
    Real* lse = static_cast<Real*>(p.lse) + head.index() * p.queries + first_row;
    out.for_each([&](int i, int c) {
      if (i >= result.rows) return;
      const Real factor = total(i) == 0 ? 0 : static_cast<Real>(p.dropout.scale) / total(i);
      result.row(i)[c] = convert<T>(factor * out(i, c));
      if (c == 0) lse[i] = top(i) + math::log(total(i));
      if (Variant::has_score && c == 0) write_correction(p, head.index() * p.queries + first_row + i, top(i), total(i));
    });
  }
};

}  // namespace flashgrad::detail::cuda::flash
