// One head's matrix of scores under a variant and the causal rule: how to compute an element, and which tiles are not
// wholly masked.
#pragma once

#include "problem.h"

namespace flashgrad::detail::cuda::flash {

/// Attention kernels are templates on a variant: this one, or one that expr/variant.h prints.
template <class R>
struct Plain {
  using Real = R;
  static constexpr bool has_score = false;
  static constexpr bool has_mask = false;
  static constexpr int read_gradients = 0;

  FG_DEVICE static Real score(const ProgramArguments& /*arguments*/, Real product, int /*batch*/, int /*head*/,
                              int /*query*/, int /*key*/) {
    return product;
  }
  FG_DEVICE static Real slope(const ProgramArguments& /*arguments*/, Real /*product*/, int /*batch*/, int /*head*/,
                              int /*query*/, int /*key*/) {
    return 1;
  }
};

/// Sends a variant down the general path. The tensor cores' fast path for unchanged scores needs a positive scale.
template <class Variant>
struct AnyScale : Variant {
  static constexpr bool has_score = true;
};

/// A variant whose mask is read from `MaskMap::bits`, and not computed.
template <class Variant>
struct WithMaskBits : Variant {};

template <class Variant>
inline constexpr bool has_mask_bits = false;
template <class Variant>
inline constexpr bool has_mask_bits<WithMaskBits<Variant>> = true;

/// Where a strip (see warp.h) starts among the scores; both are multiples of 16. The rows of a Transposed strip are
/// keys.
template <bool Transposed>
struct Corner {
  int first_row, first_key;

  FG_DEVICE int row(int e) const { return first_row + (Transposed ? strip_column(e) : strip_row(e)); }
  FG_DEVICE int key(int e) const { return first_key + (Transposed ? strip_row(e) : strip_column(e)); }
};

/// A rectangle of scores, which may overhang the last row or key.
struct Box {
  int first_row, rows, first_key, keys;
};

/// Its functions are safe at any position, but a score or a slope may be NaN where `attends` is false.
template <class Variant>
struct Head {
  using Real = typename Variant::Real;

  const Problem& p;
  int batch;
  int head;

  FG_DEVICE static Head at(const Problem& p, int index) { return {p, index / p.heads, index % p.heads}; }
  FG_DEVICE int64_t index() const { return int64_t{batch} * p.heads + head; }
  FG_DEVICE int kv_head() const { return head / p.group; }
  FG_DEVICE int query(int row) const { return row + (p.keys - p.queries); }
  FG_DEVICE DropoutStream dropout_stream() const { return {p.dropout.key.get(), static_cast<uint64_t>(index())}; }

  /// `product` is the dot product of the query and the key, already scaled.
  FG_DEVICE Real score(Real product, int row, int key) const {
    return Variant::score(p.arguments, product, batch, head, query(row), key);
  }
  /// d score / d product
  FG_DEVICE Real slope(Real product, int row, int key) const {
    return Variant::slope(p.arguments, product, batch, head, query(row), key);
  }

  FG_DEVICE int last_key(int row) const { return smaller(row + p.reach, p.keys - 1); }
  /// Rows past the last are zeros, which do no harm unless a variant changes their scores.
  FG_DEVICE bool variant_keeps(int row, int key) const {
    bool kept = true;
    if constexpr (Variant::has_score || Variant::has_mask) kept = row < p.queries;
    if constexpr (Variant::has_mask) kept &= Variant::mask(p.arguments, batch, head, query(row), key);
    return kept;
  }
  FG_DEVICE bool attends(int row, int key) const { return key <= last_key(row) && variant_keeps(row, key); }

  /// Of a cell in the mask map.
  FG_DEVICE int64_t cell_index(int i, int j) const {
    const MaskMap& map = p.mask;
    const int64_t plane = int64_t{map.batches > 1 ? batch : 0} * map.heads + (map.heads > 1 ? head : 0);
    return (plane * map.rows + i) * map.columns + j;
  }

  /// For a box whose corner is in range. A full one needs no call of `attends`.
  FG_DEVICE Coverage coverage(Box box) const {
    const int last_row = box.first_row + box.rows - 1;
    const int end_key = box.first_key + box.keys - 1;
    bool full = end_key <= last_key(box.first_row);
    if constexpr (Variant::has_score) full &= last_row < p.queries;
    if constexpr (Variant::has_mask) {
      const MaskMap& map = p.mask;
      const int last_i = smaller(last_row >> map.shift, map.rows - 1);
      const int last_j = smaller(end_key >> map.shift, map.columns - 1);
      bool empty = true;
      // Four cells at a time, which is all that most boxes have, so that their loads overlap.
      FG_UNROLL_BY(1)
      for (int i = box.first_row >> map.shift; i <= last_i; i += 2) {
        FG_UNROLL_BY(1)
        for (int j = box.first_key >> map.shift; j <= last_j; j += 2) {
          FG_UNROLL
          for (int n = 0; n < 4; ++n) {
            const Coverage cell = map.cells[cell_index(smaller(i + n / 2, last_i), smaller(j + n % 2, last_j))];
            empty &= cell == Coverage::empty;
            full &= cell == Coverage::full;
          }
        }
      }
      if (empty) return Coverage::empty;
    }
    return full ? Coverage::full : Coverage::partial;
  }
};

/// A tile to visit, or the end of a walk.
struct Step {
  int first = -1;        ///< its first key, or its first row
  bool partial = false;  ///< whether it needs masking

  FG_DEVICE explicit operator bool() const { return first >= 0; }
};

enum class Along : unsigned char { keys, rows };

/// Slides a box along the keys or down the rows, and stops at each tile that is not empty. Whole warps call it, and
/// every warp finds the same tiles.
template <class Variant, Along Direction>
class TileWalk {
 public:
  /// How many lanes of a warp must walk together.
  static constexpr int lanes = Variant::has_mask ? warp_size : 1;

  /// The box's first key (or first row) is ignored.
  FG_DEVICE TileWalk(const Head<Variant>& head, Box box) : head_(head), box_(box) {
    const Problem& p = head.p;
    if constexpr (Direction == Along::keys) {
      end_ = smaller(smaller(box.first_row + box.rows, p.queries) + p.reach, p.keys);
    } else {
      cursor_ = larger(box.first_key - p.reach, 0) / box.rows * box.rows;
      end_ = p.queries;
    }
  }

  FG_DEVICE Step next() {
    const int stride = Direction == Along::keys ? box_.keys : box_.rows;
    if constexpr (!Variant::has_mask) {
      if (cursor_ >= end_) return {};
      const int first = cursor_;
      cursor_ += stride;
      return {first, coverage(first) == Coverage::partial};
    } else {
      // Each lane checks one of the next 32 tiles, so skipping many empty ones costs little.
      while (waiting_ == 0) {
        if (cursor_ >= end_) return {};
        const int first = cursor_ + lane_index() * stride;
        const Coverage mine = first < end_ ? coverage(first) : Coverage::empty;
        waiting_ = ballot(mine != Coverage::empty);
        partial_ = ballot(mine == Coverage::partial);
        cursor_ += warp_size * stride;
      }
      const uint32_t lowest = waiting_ & (0U - waiting_);
      waiting_ ^= lowest;
      return {cursor_ - (warp_size - count_bits(lowest - 1)) * stride, (partial_ & lowest) != 0};
    }
  }

 private:
  FG_DEVICE Coverage coverage(int first) const {
    Box box = box_;
    (Direction == Along::keys ? box.first_key : box.first_row) = first;
    return head_.coverage(box);
  }

  Head<Variant> head_;
  Box box_;
  int cursor_ = 0;
  int end_ = 0;
  uint32_t waiting_ = 0;  ///< a bit for each of the 32 tiles before the cursor
  uint32_t partial_ = 0;
};

/// The head and the queries of a forward block. A head's last rows come first, as they have the most keys to visit.
template <class Variant>
struct QueryBlock {
  Head<Variant> head;
  int first_row;

  FG_DEVICE static QueryBlock at(const Problem& p, int block, int rows) {
    const int tiles = ceil_div(p.queries, rows);
    return {Head<Variant>::at(p, block / tiles), (tiles - 1 - block % tiles) * rows};
  }
};

/// The key head of a backward block, which takes one of every `splits` tiles of that head's keys.
struct KeyBlock {
  int batch, kv_head, split;

  FG_DEVICE static KeyBlock at(const Problem& p, int block) {
    const int head = block / p.splits;
    return {head / p.kv_heads, head % p.kv_heads, block % p.splits};
  }
};

}  // namespace flashgrad::detail::cuda::flash
