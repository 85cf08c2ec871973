// One query against many keys, as in decoding (flash-decoding). A block for each head would leave most of the GPU idle,
// so each warp takes a range of the keys. The block that ends last merges their partial softmaxes, in a fixed order.
#pragma once

#include "../index_error.h"
#include "head.h"

namespace flashgrad::detail::cuda::flash {

inline constexpr int split_threads = 128;
inline constexpr int split_warps = split_threads / warp_size;
inline constexpr int largest_head = 256;

/// How a head's keys are divided among blocks.
struct KeySplit {
  int blocks;          ///< for each head; those that get no keys leave at once
  void* parts;         ///< Real: each block's softmax, for the last one to join
  unsigned* finished;  ///< for each head, a count of its blocks that goes from 0 back to 0
};

/// The token that `cached_attention` appends. If `position` is null there is none, and the query stands at the last
/// key.
struct NewToken {
  HeadTensor k, v;
  const int64_t* position;
  IndexGuard guard;
  const void* cos_sin;  ///< RoPE's table, in the Real type
  bool normalize;
  double eps;
};

template <class T, class Variant>
struct SplitKeysForward : KernelOf<split_threads> {
  using Real = Wide<T>;

  /// A part is the softmax of some keys: its sums of weighted values, then its highest score, then its sum of weights.
  struct Shared {
    Real q[largest_head];
    Real weights[split_warps][warp_size];
    Real parts[split_warps * (largest_head + 2)];
    bool is_last;
  };

  Problem p;
  KeySplit split;
  NewToken token;

  FG_DEVICE void operator()() const {
    const auto head = Head<Variant>::at(p, block_index() / split.blocks);
    const int position =
        token.position != nullptr ? static_cast<int>(token.guard(*token.position, p.keys)) : p.keys - 1;
    const int per_warp = ceil_div(position + 1, split.blocks * split_threads) * warp_size;
    const int block = block_index() % split.blocks, blocks = ceil_div(position + 1, per_warp * split_warps);
    if (block >= blocks) return;

    auto& shared = shared_memory<Shared>();
    if (warp_index() == 0) copy_head(shared.q, p.q.from<T>(head.batch, head.head, 0), token.cos_sin, position);
    // Heads that share their keys each write the same ones, so that none has to wait for another.
    if (token.position != nullptr && block == blocks - 1) {
      const int batch = head.batch, kv_head = head.kv_head();
      if (warp_index() == 1)
        copy_head(p.k.from<T>(batch, kv_head, position).data, token.k.from<T>(batch, kv_head, 0), token.cos_sin,
                  position);
      if (warp_index() == 2)
        copy_head(p.v.from<T>(batch, kv_head, position).data, token.v.from<T>(batch, kv_head, 0), nullptr, position);
    }
    sync_block();

    const int pitch = p.v.columns + 2, first = (block * split_warps + warp_index()) * per_warp;
    attend(head, position, first, smaller(first + per_warp, position + 1), shared.parts + warp_index() * pitch);
    sync_block();
    if (blocks == 1) return join(head, shared.parts, split_warps, nullptr);

    Real* parts = static_cast<Real*>(split.parts) + head.index() * split.blocks * pitch;
    join(head, shared.parts, split_warps, parts + block * pitch);
    fence_device();
    sync_block();
    if (thread_index() == 0) {
      const auto last = static_cast<unsigned>(blocks - 1);
      shared.is_last = atomic_increment(split.finished + head.index(), last) == last;
    }
    sync_block();
    if (!shared.is_last) return;
    fence_device();
    join(head, parts, blocks, nullptr);
  }

  /// One warp copies a head. With `cos_sin`, it applies RoPE, and rounds as rotary.cu does.
  template <class To>
  FG_DEVICE void copy_head(To* to, const Slab<T>& from, const void* cos_sin, int position) const {
    const int size = from.columns, half = size / 2;
    const auto at = [&](int i) { return convert<Real>(from.data[i]); };
    if (cos_sin == nullptr) {
      for (int i = lane_index(); i < size; i += warp_size) to[i] = convert<To>(at(i));
      return;
    }
    Real scale = 1;
    if (token.normalize) {
      Real squares = 0;
      for (int i = lane_index(); i < size; i += warp_size) squares += at(i) * at(i);
      scale = 1 / math::sqrt(sum_over_lanes(squares) / static_cast<Real>(size) + static_cast<Real>(token.eps));
    }
    const Real* cosines = static_cast<const Real*>(cos_sin) + int64_t{position} * size;
    for (int i = lane_index(); i < half; i += warp_size) {
      const Real low = at(i), high = at(half + i), cos = cosines[i], sin = cosines[half + i];
      to[i] = convert<To>(convert<T>(scale * (low * cos - high * sin)));
      to[half + i] = convert<To>(convert<T>(scale * (high * cos + low * sin)));
    }
  }

  /// A warp's part, for the keys from `begin` up to `end`. A lane scores one key, and then sums columns of the values.
  FG_DEVICE void attend(const Head<Variant>& head, int position, int begin, int end, Real* part) const {
    const Slab<T> keys = p.k.from<T>(head.batch, head.kv_head(), 0);
    const Slab<T> values = p.v.from<T>(head.batch, head.kv_head(), 0);
    const Real minus_infinity = -math::infinity<Real>();
    Real* weights = shared_memory<Shared>().weights[warp_index()];
    Real top = minus_infinity, total = 0;
    for (int column = lane_index(); column < values.columns; column += warp_size) part[column] = 0;
    for (int first = begin; first < end; first += warp_size) {
      const int key = first + lane_index();
      bool is_seen = key < end;
      if constexpr (Variant::has_mask)
        is_seen = is_seen && Variant::mask(p.arguments, head.batch, head.head, position, key);
      Real score = minus_infinity;
      if (is_seen) {
        const Real product = static_cast<Real>(p.scale) * dot(shared_memory<Shared>().q, keys.row(key));
        score = Variant::score(p.arguments, product, head.batch, head.head, position, key);
      }
      const Real new_top = larger(top, max_over_lanes(score));
      const Real shift = new_top == minus_infinity ? 0 : new_top;
      const Real weight = math::exp(score - shift), decay = math::exp(top - shift);
      top = new_top;
      total = decay * total + sum_over_lanes(weight);
      if (ballot(is_seen) == 0) continue;

      weights[lane_index()] = weight;
      sync_warp();
      for (int column = lane_index(); column < values.columns; column += warp_size) {
        Real sum = decay * part[column];
        // Every value is loaded, whatever its weight, so that no branch keeps the loads from overlapping.
        FG_UNROLL
        for (int j = 0; j < warp_size; ++j) {
          const auto value = convert<Real>(values.row(smaller(first + j, end - 1))[column]);
          sum += weights[j] * (weights[j] != 0 ? value : 0);
        }
        part[column] = sum;
      }
      sync_warp();
    }
    if (lane_index() < 2) part[values.columns + lane_index()] = lane_index() == 0 ? top : total;
  }

  FG_DEVICE Real dot(const Real* q, const T* key) const {
    constexpr int width = 16 / sizeof(T);
    const int whole = reinterpret_cast<uint64_t>(key) % 16 == 0 ? p.k.columns / width * width : 0;
    Real sum = 0;
    FG_UNROLL_BY(8)
    for (int i = 0; i < whole; i += width) {
      const auto piece = *reinterpret_cast<const Aligned<T, width>*>(key + i);
      FG_UNROLL
      for (int n = 0; n < width; ++n) sum += q[i + n] * convert<Real>(piece.at[n]);
    }
    for (int i = whole; i < p.k.columns; ++i) sum += q[i] * convert<Real>(key[i]);
    return sum;
  }

  /// The block merges parts into `joined`, or if that is null, into the head's result. They are volatile because other
  /// blocks' parts must not come from this SM's cache.
  FG_DEVICE void join(const Head<Variant>& head, const volatile Real* parts, int count, Real* joined) const {
    const int size = p.v.columns;
    Real top = -math::infinity<Real>();
    FG_UNROLL_BY(4)
    for (int i = 0; i < count; ++i) top = larger(top, Real(parts[i * (size + 2) + size]));
    const Real shift = top == -math::infinity<Real>() ? 0 : top;
    for (int column = thread_index(); column < size; column += split_threads) {
      Real sum = 0, total = 0;
      FG_UNROLL_BY(4)
      for (int i = 0; i < count; ++i) {
        const volatile Real* part = parts + i * (size + 2);
        const Real factor = math::exp(Real(part[size]) - shift);
        sum += factor * part[column];
        total += factor * part[size + 1];
      }
      if (joined != nullptr) {
        joined[column] = sum;
        if (column == 0) joined[size] = top, joined[size + 1] = total;
        continue;
      }
      *p.out.from<T>(head.batch, head.head, 0, column).data = convert<T>(total == 0 ? 0 : sum / total);
      if (column != 0 || p.lse == nullptr) continue;
      static_cast<Real*>(p.lse)[head.index()] = top + math::log(total);
      write_correction(p, head.index(), top, total);
    }
  }
};

}  // namespace flashgrad::detail::cuda::flash
