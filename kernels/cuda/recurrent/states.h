// The two kernels that go through a head's chunks in order: forward with the state, and backward with its gradient.
//
// A block takes one slice of the values, and a warp 16 of those columns. The state stays in registers, in float32: the
// warp holds its columns transposed, as the rows of its accumulators. Each result already has the layout of the next
// matmul's left operand, so warps share only their inputs, and a chunk needs one barrier.
//
// The next chunk loads while this one is used, if both fit. In 99 KiB of shared memory, that takes keys of at most 64
// columns.
#pragma once

#include "problem.h"

namespace flashgrad::detail::cuda::chunked {

/// A chunk's inputs, in shared memory.
template <class Half, int Parts>
struct Stage {
  InputTile<Half> q[Parts], k[Parts];
  InputTile<Half> values;  ///< the slice of v, or of dout
  Tables<Half> tables;
};

template <class Half>
FG_PORTABLE constexpr int stage_bytes(int parts) {
  return (2 * parts + 1) * sizeof(InputTile<Half>) + sizeof(Tables<Half>);
}

/// Calls visit(stage, place) for each chunk of a head, while the next is on its way.
template <class Half, int Parts, bool Reversed, class Visit>
FG_DEVICE void for_each_chunk(const Problem& p, const flash::HeadTensor& values, int head, int slice, Visit visit) {
  static_assert(sizeof(Stage<Half, Parts>) == stage_bytes<Half>(Parts));
  const Place first = p.place(head, 0);
  const auto place = [&](int step) { return Place{first.batch, first.head, Reversed ? p.chunks - 1 - step : step}; };
  const auto stage = [&](int step) -> auto& { return (&shared_memory<Stage<Half, Parts>>())[step & (p.stages - 1)]; };
  const auto start_load = [&](int step) {
    auto& to = stage(step);
    FG_UNROLL
    for (int part = 0; part < Parts; ++part) {
      to.q[part].start_load(p.slab<Half>(p.q, place(step), part));
      to.k[part].start_load(p.slab<Half>(p.k, place(step), part));
    }
    to.values.start_load(p.slab<Half>(values, place(step), slice));
    start_copy(to.tables, p.tables_of<Half>(place(step)));
    copy_async_commit();
  };

  start_load(0);
  FG_UNROLL_BY(1)
  for (int step = 0; step < p.chunks; ++step) {
    const bool more = step + 1 < p.chunks;
    copy_async_wait<0>();
    sync_block();  // also says that every warp has left the other stage
    if (more && p.stages == 2) start_load(step + 1);
    visit(stage(step), place(step));
    if (more && p.stages == 1) {
      sync_block();
      start_load(step + 1);
    }
  }
}

/// A warp's 16 columns of a state, or of its gradient, transposed.
template <int Parts>
struct StateStrip {
  static constexpr int fragments = Parts * strips;
  Accumulator at[fragments];

  /// From an optional tensor [batch, heads, size, value_size].
  FG_DEVICE void load(const Problem& p, const float* from, int head, int slice) {
    if (from != nullptr) in_tensor(p, from, head, slice, [](float& mine, const float& stored) { mine = stored; });
  }
  FG_DEVICE void store(const Problem& p, float* to, int head, int slice) {
    if (to != nullptr) in_tensor(p, to, head, slice, [](const float& mine, float& stored) { stored = mine; });
  }

  FG_DEVICE void decay(float gate) {
    FG_UNROLL
    for (Accumulator& x : at) x = each_element([&](int e) { return gate * x[e]; });
  }

  /// Adds `weights` times the 16 tokens of strip `tokens` in q or k.
  template <class Half>
  FG_DEVICE void add(const Accumulator& weights, const InputTile<Half> (&rows)[Parts], int tokens) {
    const Left<Half> left = rounded<Half>(weights);
    FG_UNROLL
    for (int c = 0; c < fragments; ++c) add_matmul(at[c], left, rows[c / strips].right(tokens, c % strips));
  }

 private:
  template <class T, class Visit>
  FG_DEVICE void in_tensor(const Problem& p, T* states, int head, int slice, Visit visit) {
    const int size = p.k.columns, value_size = p.v.columns, first = slice * tile_size + 16 * warp_index();
    T* state = states + int64_t{head} * size * value_size;
    FG_UNROLL
    for (int c = 0; c < fragments; ++c) {
      FG_UNROLL
      for (int e = 0; e < 8; ++e) {
        const int key = 16 * c + strip_column(e), value = first + strip_row(e);
        if (key < size && value < value_size) visit(at[c][e], state[key * value_size + value]);
      }
    }
  }
};

/// The token of element e, in fragment c of a strip whose columns are tokens.
FG_DEVICE int token_of(int c, int e) { return 16 * c + strip_column(e); }

/// Gives `out`, the last state and the history.
template <class Half, int Parts>
struct CarryState : KernelOf<chunk_threads, 2> {
  Problem p;

  FG_DEVICE void operator()() const {
    const int head = block_index() / p.slices, slice = block_index() % p.slices;
    StateStrip<Parts> state;
    state.load(p, p.first_state, head, slice);
    for_each_chunk<Half, Parts, false>(p, p.v, head, slice,
                                       [&](const Stage<Half, Parts>& in, Place at) { step(state, in, at, slice); });
    state.store(p, p.last_state, head, slice);
  }

  FG_DEVICE void step(StateStrip<Parts>& state, const Stage<Half, Parts>& in, Place at, int slice) const {
    const int strip = warp_index();
    const Gates& gates = in.tables.gates;
    const Slab<Half> out_rows = p.slab<Half>(p.out, at, slice);
    PackedTile<Half>* kept = p.history != nullptr ? p.tiles_in<Half>(p.history, at, slice) : nullptr;

    // What the keys and the queries read from the state. `out` alone is not transposed, since it goes to a tensor.
    Accumulator recalled[strips], out[strips];
    FG_UNROLL
    for (int depth = 0; depth < Parts * strips; ++depth) {
      const int part = depth / strips, within = depth % strips;
      const Left<Half> before = rounded<Half>(state.at[depth]);
      if (kept != nullptr) kept[part].store(strip, within, before);
      FG_UNROLL
      for (int c = 0; c < strips; ++c) {
        add_matmul(recalled[c], before, in.k[part].right_transposed(c, within));
        add_matmul(out[c], in.q[part].left(c, within), before.transposed());
      }
    }
    FG_UNROLL
    for (int r = 0; r < strips; ++r) {
      out[r] = each_element([&](int e) { return p.scale * gates.since_start[16 * r + strip_row(e)] * out[r][e]; });
    }

    Accumulator writes[strips];
    find_writes(writes, recalled, in);
    state.decay(gates.across_chunk());
    FG_UNROLL
    for (int c = 0; c < strips; ++c) {
      const Left<Half> written = rounded<Half>(writes[c]);
      if (kept != nullptr) kept[Parts].store(strip, c, written);
      FG_UNROLL
      for (int r = c; r < strips; ++r) add_matmul(out[r], in.tables.reads.left(r, c), written.transposed());
      state.add(each_element([&](int e) { return gates.until_end[token_of(c, e)] * writes[c][e]; }), in.k, c);
      store_fragment(out_rows, c, strip, out[c]);
    }
  }

  FG_DEVICE void find_writes(Accumulator (&writes)[strips], const Accumulator (&recalled)[strips],
                             const Stage<Half, Parts>& in) const {
    const Gates& gates = in.tables.gates;
    Left<Half> v[strips];
    FG_UNROLL
    for (int c = 0; c < strips; ++c) v[c] = in.values.left_transposed(c, warp_index());
    if (!p.erases()) {
      FG_UNROLL
      for (int c = 0; c < strips; ++c) writes[c] = each_element([&](int e) { return v[c][e]; });
      return;
    }
    FG_UNROLL
    for (int c = 0; c < strips; ++c) {
      const Left<Half> u = rounded<Half>(each_element([&](int e) {
        return gates.beta[token_of(c, e)] * (v[c][e] - gates.since_start[token_of(c, e)] * recalled[c][e]);
      }));
      FG_UNROLL
      for (int r = c; r < strips; ++r) add_matmul(writes[r], u, in.tables.inverse.right_transposed(r, c));
    }
  }
};

/// Gives the first state's gradient and `dhistory`.
template <class Half, int Parts>
struct CarryGradient : KernelOf<chunk_threads, 2> {
  Problem p;

  FG_DEVICE void operator()() const {
    const int head = block_index() / p.slices, slice = block_index() % p.slices;
    StateStrip<Parts> dstate;
    dstate.load(p, p.dlast_state, head, slice);
    for_each_chunk<Half, Parts, true>(p, p.dout, head, slice, [&](const Stage<Half, Parts>& in, Place at) {
      step(dstate, in, p.tiles_in<Half>(p.dhistory, at, slice));
    });
    dstate.store(p, p.dfirst_state, head, slice);
  }

  FG_DEVICE void step(StateStrip<Parts>& dstate, const Stage<Half, Parts>& in, PackedTile<Half>* kept) const {
    const int strip = warp_index();
    const Gates& gates = in.tables.gates;

    Accumulator dwrites[strips];
    FG_UNROLL
    for (int depth = 0; depth < Parts * strips; ++depth) {
      const int part = depth / strips, within = depth % strips;
      const Left<Half> dnext = rounded<Half>(dstate.at[depth]);
      kept[part].store(strip, within, dnext);
      FG_UNROLL
      for (int c = 0; c < strips; ++c) add_matmul(dwrites[c], dnext, in.k[part].right_transposed(c, within));
    }
    FG_UNROLL
    for (int c = 0; c < strips; ++c) {
      dwrites[c] = each_element([&](int e) { return gates.until_end[token_of(c, e)] * dwrites[c][e]; });
    }

    dstate.decay(gates.across_chunk());
    FG_UNROLL
    for (int r = 0; r < strips; ++r) {
      const Left<Half> dout = in.values.left_transposed(r, strip);
      FG_UNROLL
      for (int c = 0; c <= r; ++c) add_matmul(dwrites[c], dout, in.tables.reads.right(r, c));
      dstate.add(each_element([&](int e) { return p.scale * gates.since_start[token_of(r, e)] * dout[e]; }), in.q, r);
    }
    if (!p.erases()) {
      FG_UNROLL
      for (int c = 0; c < strips; ++c) kept[Parts].store(strip, c, rounded<Half>(dwrites[c]));
      return;
    }

    Accumulator du[strips];
    FG_UNROLL
    for (int r = 0; r < strips; ++r) {
      const Left<Half> left = rounded<Half>(dwrites[r]);
      FG_UNROLL
      for (int c = 0; c <= r; ++c) add_matmul(du[c], left, in.tables.inverse.right(r, c));
    }
    FG_UNROLL
    for (int c = 0; c < strips; ++c) {
      kept[Parts].store(strip, c, rounded<Half>(du[c]));
      const auto erased = [&](int e) { return gates.since_start[token_of(c, e)] * gates.beta[token_of(c, e)]; };
      dstate.add(each_element([&](int e) { return -erased(e) * du[c][e]; }), in.k, c);
    }
  }
};

}  // namespace flashgrad::detail::cuda::chunked
