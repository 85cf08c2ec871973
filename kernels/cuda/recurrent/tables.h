// Forward's first kernel: what does not depend on the state (the decays, `reads` and `inverse`), for all chunks at
// once. A block takes a chunk, and a warp 16 of its tokens.
#pragma once

#include "inverse.h"
#include "problem.h"

namespace flashgrad::detail::cuda::chunked {

template <class Half>
struct FillTables : KernelOf<chunk_threads, has_unit<Half> ? 3 : 4> {
  struct Shared {
    Gates gates;
    UnitLowerMatrix erases;
  };
  /// One for each part follows `Shared`.
  struct Part {
    InputTile<Half> q, k;
  };
  static FG_PORTABLE constexpr int shared_bytes(int parts) { return sizeof(Shared) + parts * sizeof(Part); }

  Problem p;

  FG_DEVICE void operator()() const {
    const Place at = p.place(block_index() / p.chunks, block_index() % p.chunks);
    Shared& shared = shared_memory<Shared>();
    Part* parts = reinterpret_cast<Part*>(&shared + 1);
    Tables<Half>& tables = p.tables_of<Half>(at);
    const int strip = own_strip();

    FG_UNROLL_BY(1)
    for (int part = 0; part < p.parts; ++part) {
      parts[part].q.start_load(p.slab<Half>(p.q, at, part));
      parts[part].k.start_load(p.slab<Half>(p.k, at, part));
    }
    copy_async_commit();
    if (strip == 0) fill_gates(shared.gates, at);
    copy_async_wait<0>();
    sync_block();
    if (const int i = thread_index(); i < static_cast<int>(sizeof(Gates) / 16)) {
      reinterpret_cast<SixteenBytes*>(&tables.gates)[i] = reinterpret_cast<const SixteenBytes*>(&shared.gates)[i];
    }

    Accumulator qk[strips], kk[strips];
    FG_UNROLL_BY(1)
    for (int part = 0; part < p.parts; ++part) {
      FG_UNROLL
      for (int depth = 0; depth < strips; ++depth) {
        const Left<Half> q = parts[part].q.left(strip, depth), k = parts[part].k.left(strip, depth);
        FG_UNROLL
        for (int c = 0; c < strips; ++c) {
          const Right<Half> keys = parts[part].k.right_transposed(c, depth);
          add_matmul(qk[c], q, keys);
          add_matmul(kk[c], k, keys);
        }
      }
    }

    FG_UNROLL
    for (int c = 0; c < strips; ++c) {
      if (c > strip) continue;
      Accumulator reads, erases;
      FG_UNROLL
      for (int e = 0; e < 8; ++e) {
        const int i = 16 * strip + strip_row(e), j = 16 * c + strip_column(e);
        const float between = shared.gates.between(i, j), beta = shared.gates.beta[i];
        reads[e] = j <= i ? p.scale * between * qk[c][e] : 0;
        erases[e] = j < i ? beta * between * kk[c][e] : 0;
      }
      tables.reads.store(strip, c, rounded<Half>(reads));
      shared.erases.store(strip, c, erases);
    }
    if (!p.erases()) return;
    shared.erases.invert([&](int c, const Accumulator& x) { tables.inverse.store(strip, c, rounded<Half>(x)); });
  }

  /// One warp does this. A lane takes a token in each half of the chunk.
  FG_DEVICE void fill_gates(Gates& gates, Place at) const {
    // A gate of 0 has a logarithm of minus infinity, and a difference of two sums of those would be NaN. So logarithms
    // are raised to that of 2^-256, which is still 0 in float32.
    constexpr float lowest_log = -256;
    const int lane = lane_index();
    float logs[2], betas[2];
    FG_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int t = half * warp_size + lane;
      const bool exists = t < p.tokens_from(at);
      logs[half] = exists && p.log_decay != nullptr ? p.log_decay[p.first_token(at) + t] : 0;
      betas[half] = exists && p.erases() ? p.beta[p.first_token(at) + t] : 0;
    }
    float whole = 0, fraction = 0;
    FG_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int t = half * warp_size + lane;
      const float log = log2_e * logs[half] < lowest_log ? lowest_log : log2_e * logs[half];
      const float nearest = FG_LIBM(rintf)(log);
      whole = shuffle(whole, warp_size - 1) + running_sum(nearest);
      fraction = shuffle(fraction, warp_size - 1) + running_sum(log - nearest);
      gates.log_whole[t] = whole;
      gates.log_fraction[t] = fraction;
      gates.since_start[t] = fast_exp2(whole + fraction);
      gates.beta[t] = betas[half];
    }
    sync_warp();
    FG_UNROLL
    for (int t = 0; t < chunk_size; t += warp_size) gates.until_end[t + lane] = gates.between(chunk_size - 1, t + lane);
  }

  /// The sum over the lanes up to this one.
  static FG_DEVICE float running_sum(float x) {
    FG_UNROLL
    for (int step = 1; step < warp_size; step *= 2) {
      const float before = shuffle(x, (lane_index() - step) & (warp_size - 1));
      x += lane_index() >= step ? before : 0;
    }
    return x;
  }
};

}  // namespace flashgrad::detail::cuda::chunked
