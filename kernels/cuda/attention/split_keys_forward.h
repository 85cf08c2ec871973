// One query against many keys, as in decoding (flash-decoding). A block for each head would leave most of the card
// idle, so each warp takes a stretch of the keys, and a second kernel joins their softmaxes in a fixed order.
#pragma once

#include "head.h"

namespace flashgrad::detail::cuda::flash {

inline constexpr int split_threads = 128;
inline constexpr int split_warps = split_threads / warp_size;

/// For each head and stretch: its sum of weighted values, then its highest score, then its sum of weights.
template <class Real>
struct Stretches {
  Real* data;
  int count;  ///< for each head
  int keys;   ///< in each

  FG_DEVICE Real* of(const Problem& p, int64_t head, int stretch) const {
    return data + (head * count + stretch) * (p.v.columns + 2);
  }
};

template <class T, class Variant>
struct SplitKeysForward : KernelOf<split_threads> {
  using Real = Wide<T>;
  static constexpr int per_lane = 256 / warp_size;

  Problem p;
  Stretches<Real> stretches;

  FG_DEVICE void operator()() const {
    const int blocks = stretches.count / split_warps;
    const auto head = Head<Variant>::at(p, block_index() / blocks);
    const int stretch = block_index() % blocks * split_warps + warp_index();
    Real* q = &shared_memory<Real>();
    for (int i = thread_index(); i < p.q.columns; i += threads)
      q[i] = convert<Real>(p.q.from<T>(head.batch, head.head, 0).data[i]);
    sync_block();

    const Slab<T> keys = p.k.from<T>(head.batch, head.kv_head(), 0);
    const Slab<T> values = p.v.from<T>(head.batch, head.kv_head(), 0);
    const Real minus_infinity = -math::infinity<Real>();
    Real top = minus_infinity, total = 0, out[per_lane] = {};
    const int end = smaller((stretch + 1) * stretches.keys, p.keys);
    for (int first = stretch * stretches.keys; first < end; first += warp_size) {
      // A lane scores one key, and then sums some columns of the values.
      const int key = first + lane_index();
      Real score = minus_infinity;
      if (key < end && head.attends(0, key))
        score = head.score(static_cast<Real>(p.scale) * dot(q, keys.row(key)), 0, key);
      const Real new_top = larger(top, max_over_lanes(score));
      const Real shift = new_top == minus_infinity ? 0 : new_top;
      const Real weight = math::exp(score - shift), decay = math::exp(top - shift);
      top = new_top;
      total = decay * total + sum_over_lanes(weight);
      FG_UNROLL
      for (Real& sum : out) sum *= decay;
      for (int j = 0; j < warp_size; ++j) {
        const Real factor = shuffle(weight, j);
        if (factor == 0) continue;
        FG_UNROLL
        for (int c = 0; c < per_lane; ++c) {
          if (const int column = c * warp_size + lane_index(); column < values.columns)
            out[c] += factor * convert<Real>(values.row(first + j)[column]);
        }
      }
    }

    Real* result = stretches.of(p, head.index(), stretch);
    FG_UNROLL
    for (int c = 0; c < per_lane; ++c) {
      if (const int column = c * warp_size + lane_index(); column < values.columns) result[column] = out[c];
    }
    if (lane_index() < 2) result[values.columns + lane_index()] = lane_index() == 0 ? top : total;
  }

  FG_DEVICE Real dot(const Real* q, const T* key) const {
    constexpr int width = 16 / sizeof(T);
    Real sum = 0;
    int i = 0;
    for (; reinterpret_cast<uint64_t>(key) % 16 == 0 && i + width <= p.k.columns; i += width) {
      const auto piece = *reinterpret_cast<const Aligned<T, width>*>(key + i);
      FG_UNROLL
      for (int n = 0; n < width; ++n) sum += q[i + n] * convert<Real>(piece.at[n]);
    }
    for (; i < p.k.columns; ++i) sum += q[i] * convert<Real>(key[i]);
    return sum;
  }
};

}  // namespace flashgrad::detail::cuda::flash
