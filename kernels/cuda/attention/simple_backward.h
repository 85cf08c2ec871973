// Flash attention's backward pass, written to be read. docs/derivations.md derives it under the same names and numbers.
//
// The barriers have the same two purposes as those of simple_forward.h.
//
//   barrier   without it
//   B1        a matmul would read rows that are not loaded yet
//   B2        a thread would read a matmul's result that another has yet to write
//   B3        steps 2 and 7 would read the matmuls' raw results in place of the weights and their gradients
//   B4        the next q and dout would be loaded over those in use, or dk and dv stored unfinished
#pragma once

#include "captured_gradients.h"
#include "matrix.h"

namespace flashgrad::detail::cuda::flash {

/// A block owns `tile` keys of one key head, and walks over the queries `tile` at a time. So dk and dv are its alone,
/// while dq gets a share from every block. RowTerms runs before it, and SumQueryGradient after.
template <class T, class Variant>
struct SimpleBackward : KernelOf<simple_threads> {
  using Real = Wide<T>;

  Problem p;
  int tile;

  /// After these comes a GradientTable for each warp, if captured tensors need gradients.
  FG_PORTABLE static int shared_elements(int tile, int size, int value_size) {
    return tile * (3 * padded_columns(size) + 3 * padded_columns(value_size) + 2 * padded_columns(tile));
  }

  FG_DEVICE void operator()() const {
    const KeyBlock block = KeyBlock::at(p, block_index());
    const Real scale = static_cast<Real>(p.scale);

    SharedMatrices<Real> shared{tile};
    const auto q = shared.take(p.q.columns);
    const auto k = shared.take(p.k.columns);
    const auto dk = shared.take(p.k.columns);
    const auto v = shared.take(p.v.columns);
    const auto dv = shared.take(p.v.columns);
    const auto dout = shared.take(p.v.columns);
    const auto weights = shared.take(tile);  // holds the scaled dot products first
    const auto ddots = shared.take(tile);    // holds the weights' gradients first
    CapturedGradients<Variant> captured(p, reinterpret_cast<GradientTable<Real>*>(shared.unused) + warp_index());

    for (int first_key = block.split * tile; first_key < p.keys; first_key += p.splits * tile) {
      k.load(p.k.from<T>(block.batch, block.kv_head, first_key));
      v.load(p.v.from<T>(block.batch, block.kv_head, first_key));
      dk.fill(0);
      dv.fill(0);

      for (int member = 0; member < p.group; ++member) {
        const Head<Variant> head{p, block.batch, block.kv_head * p.group + member};
        const DropoutStream random = head.dropout_stream();
        const int64_t head_row = head.index() * p.padded_queries;
        const Real* lse = static_cast<Real*>(p.shift) + head_row;
        const Real* delta = static_cast<Real*>(p.delta) + head_row;
        Real* dq = static_cast<Real*>(p.dq_sum) + block.split * p.slice_stride + head_row * q.columns;

        TileWalk<Variant, Along::rows> walk(head, {0, tile, first_key, tile});
        while (const Step step = walk.next()) {
          const int first_row = step.first;
          q.load(p.q.from<T>(head.batch, head.head, first_row));
          dout.load(p.dout.from<T>(head.batch, head.head, first_row));
          sync_block();  // B1: the tiles are loaded

          multiply(q, k.transposed(), [&](int i, int j, Real dot) { weights(i, j) = scale * dot; });
          multiply(dout, v.transposed(), [&](int i, int j, Real dot) { ddots(i, j) = dot; });
          sync_block();  // B2: both matmuls are done

          weights.for_each([&](int i, int j) {
            const int row = first_row + i;
            const int key = first_key + j;
            const bool attends = !step.partial || head.attends(row, key);
            const bool dropped = p.dropout.active() && !p.dropout.keeps(random.score(row, key));
            const Real keep = dropped ? 0 : static_cast<Real>(p.dropout.scale);

            const Real product = weights(i, j);
            const Real weight = attends ? math::exp(head.score(product, row, key) - lse[row]) : 0;  // step 1
            const Real dweight = keep * ddots(i, j);                                                // step 3
            const Real dscore = weight == 0 ? 0 : weight * (dweight - delta[row]);                  // step 4
            ddots(i, j) = weight == 0 ? 0 : dscore * head.slope(product, row, key) * scale;         // step 6
            weights(i, j) = keep * weight;
            captured.add(head, product, row, key, dscore);
          });
          captured.end_tile();
          sync_block();  // B3: every weight and gradient is there

          multiply(weights.transposed(), dout, [&](int j, int c, Real sum) { dv(j, c) += sum; });  // step 2
          multiply(ddots.transposed(), q, [&](int j, int c, Real sum) { dk(j, c) += sum; });       // step 7
          multiply(ddots, k,
                   [&](int i, int c, Real sum) { atomic_add(dq + int64_t{first_row + i} * q.columns + c, sum); });
          sync_block();  // B4: nobody still reads this step's tiles, or adds to dk and dv
        }
      }

      dk.store(p.dk.from<T>(block.batch, block.kv_head, first_key));
      dv.store(p.dv.from<T>(block.batch, block.kv_head, first_key));
    }
    captured.finish();
  }
};

}  // namespace flashgrad::detail::cuda::flash
