// Flash attention on the CPU. docs/derivations.md derives the steps; here a thread takes a block of queries through the
// keys a tile at a time, with everything that it touches in cache.
#pragma once

#include "scores.h"
#include "tile.h"

namespace flashgrad::detail::cpu {

struct Sizes {
  explicit Sizes(const AttentionArgs& args)
      : batch(args.q.shape[0]),
        heads(args.q.shape[1]),
        kv_heads(args.k.shape[1]),
        queries(args.q.shape[2]),
        keys(args.k.shape[2]),
        size(args.q.shape[3]),
        value_size(args.v.shape[3]),
        // Narrow blocks compute fewer masked scores in a short causal sequence.
        width(std::min(ceil_div<int64_t>(queries, 16) * 16, args.causal && keys <= 128 ? 32 : max_tile_queries)),
        blocks(ceil_div(queries, width)) {}

  int64_t group() const { return heads / kv_heads; }
  /// About what one block of queries costs.
  int64_t block_cost() const { return width * keys * (size + value_size) / 32; }

  /// Counts through batch, head and block. Within a head it alternates between the ends, which evens out causal work.
  QueryBlock block(int64_t index) const {
    const int64_t in_head = index % blocks;
    const int64_t first_row = (in_head % 2 == 0 ? in_head / 2 : blocks - 1 - in_head / 2) * width;
    return {index / blocks / heads, index / blocks % heads, first_row, std::min(width, queries - first_row)};
  }
  /// Where the keys or values of query head `head` start, counting heads through the batch.
  int64_t kv_offset(const View& view, int64_t head) const {
    return head / heads * view.strides[0] + head % heads / group() * view.strides[1];
  }

  int64_t batch, heads, kv_heads, queries, keys, size, value_size;
  int64_t width;   ///< queries in a block
  int64_t blocks;  ///< in a head
};

/// exp(score - reference), where the reference is no less than the score. A float below about 1e-26 becomes 0, or
/// multiplying by it would give subnormals, which are slow.
FG_PORTABLE Lanes<double> weight_of(Lanes<double> score, Lanes<double> reference) {
  return math::exp(score - reference);
}
FG_PORTABLE Lanes<float> weight_of(Lanes<float> score, Lanes<float> reference) {
  using L = Lanes<float>;
  const L difference = score - reference;
  const L gap = select(difference > L(0), L(0), difference);
  return select(gap < L(-60), L(0), math::exp_in_range(gap));
}

void attend_with_one_query(const AttentionArgs& args);

/// One thread's state, for both the forward and the backward pass.
template <class T>
class Worker {
 protected:
  explicit Worker(const AttentionArgs& args) : args(args), n(args) {}

  /// Loads the block's queries, and its keys and values unless they are still there. Returns how many keys it sees.
  int64_t begin(const QueryBlock& block) {
    const int64_t head = block.batch * n.heads + block.head;
    if (head / n.group() != loaded_) {
      k.load(args.k, n.kv_offset(args.k, head), n.keys);
      v.load(args.v, n.kv_offset(args.v, head), n.keys);
      loaded_ = head / n.group();
    }
    q.load(args.q, block.offset_in(args.q), block.rows);
    q_transposed.transpose(q, block.rows);
    return scorer.set_queries(block);
  }

  /// out [keys, width] = factor rows [keys, size] transposed [size, width]
  void multiply_keys(const Tile<T>& out, const Tile<T>& rows, int64_t first, int64_t count, const Tile<T>& transposed,
                     T factor) {
    TileMatmul<T>{out[0],       rows[first], rows.pitch, 1,      transposed[0], count,
                  rows.columns, n.width,     false,      factor, narrow}
        .run();
  }
  /// For each query, adds the rows of some keys, each times its entry in `tile`.
  void gather(const Tile<T>& sums, int64_t queries, const Tile<T>& tile, const T* rows, int64_t keys, T factor) {
    TileMatmul<T>{sums[0], tile[0], 1, n.width, rows, queries, keys, sums.pitch, true, factor, narrow}.run();
  }

  const AttentionArgs& args;
  const Sizes n;
  const T scale = static_cast<T>(args.scale);
  const bool narrow = args.q.dtype == bfloat16;
  Scorer<T> scorer{args, n.width};
  Tile<T> k{n.keys, n.size}, v{n.keys, n.value_size};
  Tile<T> q{n.width, n.size}, q_transposed{n.size, n.width};
  Tile<T> weights{tile_keys, n.width}, factors{tile_keys, n.width};
  Tile<T> out{n.width, n.value_size};

 private:
  int64_t loaded_ = -1;
};

}  // namespace flashgrad::detail::cpu
