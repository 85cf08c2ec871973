// The argument of linear attention's tensor-core kernels, and what they hand to each other. docs/derivations.md
// derives the formulas under the same names.
//
// A chunk is 64 tokens. A head's keys are cut into parts of 64 columns, and its values into slices of 64.
#pragma once

#include "fragments.h"

namespace flashgrad::detail::cuda::chunked {

inline constexpr int chunk_size = tile_size;

/// One number for each token of a chunk. Tokens past the end have a gate of 1 and a beta of 0.
struct alignas(128) Gates {
  float since_start[chunk_size], until_end[chunk_size];
  float beta[chunk_size];  ///< 0 if the call has none
  /// log2 of `since_start`. The integer and fractional parts of the gates' logarithms are summed separately. The first
  /// sum is exact, so a difference of two sums loses no digits to a tiny gate that came before both.
  float log_whole[chunk_size], log_fraction[chunk_size];

  /// For j <= i.
  FG_DEVICE float between(int i, int j) const {
    return fast_exp2((log_whole[i] - log_whole[j]) + (log_fraction[i] - log_fraction[j]));
  }
  FG_DEVICE float across_chunk() const { return since_start[chunk_size - 1]; }
};

/// What a chunk needs that does not depend on the state.
template <class Half>
struct Tables {
  Gates gates;
  LowerTile<Half> reads;
  LowerTile<Half> inverse;  ///< only with beta
};

/// A chunk of one head.
struct Place {
  int batch, head, chunk;
};

struct Problem {
  flash::HeadTensor q, k, v, out;
  const float *log_decay, *beta;  ///< optional [batch, heads, time]
  const float* first_state;       ///< optional [batch, heads, size, value_size]
  float* last_state;
  void* tables;  ///< Tables [batch, heads, chunks]
  /// Optional PackedTile [batch, heads, chunks, slices, parts + 1]: the parts of the state before the chunk, and then
  /// the chunk's writes. Both are transposed, so that their rows are the slice's columns.
  void* history;
  int heads, time, chunks, parts, slices;
  int stages;  ///< the chunks that a block of states.h holds in shared memory: 2 if they fit, or else 1
  float scale;

  // For backward only.
  flash::HeadTensor dout, dq, dk, dv;
  const float* dlast_state;  ///< optional
  float* dfirst_state;       ///< optional
  void* dhistory;            ///< like `history`: dnext, and then du
  /// Optional. Each part of the keys has a copy [batch, heads, time] for its share, `part_stride` after the one before.
  float *dlog_decay, *dbeta;
  int64_t part_stride;
  int jobs;  ///< of gradients.h: one for each part of each chunk

  FG_DEVICE bool erases() const { return beta != nullptr; }
  /// `head` is counted through all batches.
  FG_DEVICE Place place(int head, int chunk) const { return {head / heads, head % heads, chunk}; }
  FG_DEVICE int64_t number_of(Place at) const { return (at.batch * heads + at.head) * chunks + at.chunk; }
  FG_DEVICE int64_t first_token(Place at) const {
    return int64_t{at.batch * heads + at.head} * time + at.chunk * chunk_size;
  }
  /// This may be more than a chunk.
  FG_DEVICE int tokens_from(Place at) const { return time - at.chunk * chunk_size; }

  /// A chunk's rows of a tensor, from a part or slice on.
  template <class Half>
  FG_DEVICE Slab<Half> slab(const flash::HeadTensor& x, Place at, int part) const {
    return x.from<Half>(at.batch, at.head, at.chunk * chunk_size, part * tile_size);
  }
  template <class Half>
  FG_DEVICE Tables<Half>& tables_of(Place at) const {
    return static_cast<Tables<Half>*>(tables)[number_of(at)];
  }
  /// The parts + 1 tiles of a slice, in `history` or `dhistory`.
  template <class Half>
  FG_DEVICE PackedTile<Half>* tiles_in(void* all, Place at, int slice) const {
    return static_cast<PackedTile<Half>*>(all) + (number_of(at) * slices + slice) * (parts + 1);
  }
};

}  // namespace flashgrad::detail::cuda::chunked
