// The argument of every attention kernel.
#pragma once

#include "../../portable/math.h"
#include "../../portable/program.h"
#include "../../portable/random.h"
#include "../warp.h"

namespace flashgrad::detail::cuda::flash {

/// Rows of one head, in global memory.
template <class T>
struct Slab {
  T* data;
  int64_t stride;
  int rows;
  int columns;

  FG_DEVICE T* row(int index) const { return data + index * stride; }
};

/// [batch, heads, rows, columns], with a last stride of 1.
struct HeadTensor {
  void* data;
  int64_t batch_stride, head_stride, row_stride;
  int rows, columns;

  /// The part of a head from (row, column) on.
  template <class T>
  FG_DEVICE Slab<T> from(int batch, int head, int row, int column = 0) const {
    T* corner = static_cast<T*>(data) + batch * batch_stride + head * head_stride + row * row_stride + column;
    return {corner, row_stride, rows - row, columns - column};
  }
};

/// What a mask keeps of a cell of 64 x 64 scores, as a warpgroup holds them: a word for each thread, and in it a bit
/// for each element. The second set is for transposed strips.
struct CellBits {
  static constexpr int side = 64;
  uint32_t words[2][4 * warp_size];
};

/// What a variant's mask leaves of each square cell of the scores. See mask_map.h.
struct MaskMap {
  Coverage* cells;
  int batches, heads;  ///< 1 where the mask does not vary
  int rows, columns;
  int shift;       ///< a cell's side is 1 << shift
  CellBits* bits;  ///< null, or one for each cell
};

/// A sum in fixed point, whose value does not depend on the order of its terms. See captured_gradients.h.
struct ExactSum {
  static constexpr int words = 4;
  int64_t word[words];
};

/// "Real" is float64 for float64 tensors, and otherwise float32.
struct Problem {
  HeadTensor q, k, v, out;
  void* lse;  ///< Real [batch, heads, queries]
  int batches, heads, kv_heads, queries, keys;
  int group;  ///< query heads for each key head
  int reach;  ///< row i sees no key after i + reach; this is all that `causal` changes
  double scale;
  Dropout dropout;
  float single_scale, single_dropout_scale;  ///< rounded once, since a conversion in a loop is slow
  MaskMap mask;

  // For backward only, but for `shift`.
  HeadTensor dq, dk, dv, dout;
  int padded_queries;
  /// Real [batch, heads, padded_queries]: lse, or infinity for a row whose weights are all zero. In forward it is
  /// AttentionArgs::correction instead, or null.
  void* shift;
  void* delta;  ///< shaped like it: dot(dout, out) - dlse
  /// A key head's tiles are divided among `splits` blocks. Block s adds into the slice of `dq_sum` at s * slice_stride.
  /// There is one slice for all of them, or in deterministic mode one for each, so that no two add to one place.
  void* dq_sum;
  int splits, slices;
  int64_t slice_stride;
  void* captured_sums;       ///< Real: the gradients of all captured tensors, end to end
  ExactSum* captured_exact;  ///< the same elements, in deterministic mode

  ProgramArguments arguments;
};

/// For row `index` of all heads, whose lse is top + log(total).
template <class Real>
FG_DEVICE void write_correction(const Problem& p, int64_t index, Real top, Real total) {
  if (p.shift == nullptr) return;
  const Real lse = static_cast<Real*>(p.lse)[index];
  static_cast<Real*>(p.shift)[index] = total == 0 ? 0 : math::exp(lse - top) / total;
}

/// The block index in reverse, for a pass over what the previous kernel wrote, whose end is still in the L2 cache.
FG_DEVICE int block_from_end() { return block_count() - 1 - block_index(); }

FG_PORTABLE constexpr int smaller(int a, int b) { return a < b ? a : b; }
FG_PORTABLE constexpr int larger(int a, int b) { return a > b ? a : b; }
FG_DEVICE float larger(float a, float b) { return FG_LIBM(fmaxf)(a, b); }
FG_DEVICE double larger(double a, double b) { return FG_LIBM(fmax)(a, b); }

/// Combines the values of the lanes that differ only in bits from First up to but not including End.
template <int First = 1, int End = warp_size, class T>
FG_DEVICE T sum_over_lanes(T value) {
  FG_UNROLL
  for (int bit = First; bit < End; bit *= 2) value += shuffle_xor(value, bit);
  return value;
}
template <int First = 1, int End = warp_size, class T>
FG_DEVICE T max_over_lanes(T value) {
  FG_UNROLL
  for (int bit = First; bit < End; bit *= 2) value = larger(value, shuffle_xor(value, bit));
  return value;
}

}  // namespace flashgrad::detail::cuda::flash
