// The forward pass on mma.sync tensor cores: simple_forward.h with the scores and the output in registers.
#pragma once

#include "strip.h"
#include "tile.h"

namespace flashgrad::detail::cuda::flash {

/// A block of four warps owns `rows()` queries, and takes `keys` keys a step.
struct ForwardShape {
  static constexpr int threads = 128;
  int size;
  int strips;  ///< for each warp; two share each read of K and V
  int keys;

  FG_PORTABLE constexpr int rows() const { return threads / warp_size * strips * 16; }
  FG_PORTABLE constexpr int shared_bytes() const { return 2 * size * (rows() + 2 * keys) + 16; }
};

/// `size` is the head size, rounded up to 32, 64, 128 or 256. Registers set the limits, and so do Turing's 64 KiB
/// of shared memory.
FG_PORTABLE constexpr ForwardShape forward_shape(int size, bool turing) {
  return {size, size <= 128 ? 2 : 1, turing ? 32 : 64};
}

template <class Cores, int Size, class Variant>
struct TensorCoreForward : KernelOf<ForwardShape::threads> {
  using Half = typename Cores::Half;
  static constexpr int strips = forward_shape(Size, Cores::is_turing).strips;
  static constexpr int rows = forward_shape(Size, Cores::is_turing).rows();
  static constexpr int keys = forward_shape(Size, Cores::is_turing).keys;

  struct Shared {
    SharedTile<Cores, rows, Size> q;
    SharedTile<Cores, keys, Size> k, v;
    DropoutStream random;  ///< here, so that it takes no registers between its uses
  };
  static_assert(sizeof(Shared) == forward_shape(Size, Cores::is_turing).shared_bytes());

  Problem p;

  FG_DEVICE void operator()() const {
    auto& shared = shared_memory<Shared>();
    const auto block = QueryBlock<Variant>::at(p, block_index(), rows);
    const Head<Variant> head = block.head;
    const int kv_head = head.kv_head();
    const int warp_row = shuffle(warp_index(), 0) * strips * 16;
    const int first_row = block.first_row + warp_row;
    const auto start_load = [&](auto& tile, const HeadTensor& tensor, int tensor_head, int row) {
      tile.template start_load<threads>(tensor.from<Half>(head.batch, tensor_head, row));
      Cores::commit_copies();
    };

    TileWalk<Variant, Along::keys> walk(head, {block.first_row, rows, 0, keys});
    Step step = walk.next();
    if (step) {
      start_load(shared.q, p.q, head.head, block.first_row);
      start_load(shared.k, p.k, kv_head, step.first);
    }
    if (p.dropout.active() && thread_index() == 0) shared.random = head.dropout_stream();
    RunningSoftmax<Variant> softmax[strips];
    float out[strips][Size / 2] = {};

    // V arrives while K is in use, and the next K while V is, so one buffer for each is enough.
    while (step) {
      Cores::await_copies();
      sync_block();  // K is here, and nobody still reads V
      start_load(shared.v, p.v, kv_head, step.first);
      float weights[strips][keys / 2] = {};
      multiply_add<Cores, Size>(weights, shared.q.from(warp_row), shared.k.transposed());

      Cores::await_copies();
      sync_block();  // V is here, and nobody still reads K
      const Step next = walk.next();
      if (next) start_load(shared.k, p.k, kv_head, next.first);

      FG_UNROLL
      for (int s = 0; s < strips; ++s) make_scores(weights[s], head, {first_row + 16 * s, step.first}, {step.partial});
      FG_UNROLL
      for (int s = 0; s < strips; ++s) {
        float decay[2];
        softmax[s].add(p, weights[s], decay);
        scale_rows(out[s], decay);
      }
      if (p.dropout.active()) {
        FG_UNROLL
        for (int s = 0; s < strips; ++s) {
          draw_dropout<keys / 2>(p.dropout, shared.random, Corner<false>{first_row + 16 * s, step.first},
                                 [&](int e, bool kept) { weights[s][e] = kept ? weights[s][e] : 0; });
        }
      }
      multiply_add<Cores, keys>(out, RegisterTile<Half, strips, keys>(weights), shared.v.from());
      step = next;
    }

    FG_UNROLL
    for (int s = 0; s < strips; ++s) {
      float factor[2];
      softmax[s].finish(head, first_row + 16 * s, factor);
      scale_rows(out[s], factor);
    }
    shared.q.store_through(warp_row, RegisterTile<Half, strips, Size>(out),
                           p.out.from<Half>(head.batch, head.head, first_row));
  }
};

}  // namespace flashgrad::detail::cuda::flash
