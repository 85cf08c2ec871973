// The building blocks of a generated elementwise kernel. expr/fused_source.cpp writes the rest, and fused.cu launches
// it. A thread takes one pack of eight elements of one row, and the threads of a row can reduce it among themselves.
#pragma once

#include "../portable/program.h"
#include "../portable/random.h"
#include "fast_math.h"
#include "index_error.h"
#include "pack.h"

namespace flashgrad::detail::cuda {

inline constexpr int fused_threads = 256, most_row_threads = 512, fused_max_rank = 8, fused_max_masks = 4;

/// A size with its reciprocal, since a GPU has no instruction that divides integers.
struct FusedSize {
  int64_t value;
  uint32_t reciprocal;  ///< 2^(31 + shift) / value, rounded up
  int shift;

  /// n / value, for n below 2^31.
  FG_DEVICE uint32_t divide(uint32_t n) const { return uint32_t(uint64_t{2 * n} * reciprocal >> 32) >> shift; }
  FG_DEVICE uint64_t divide(uint64_t n) const { return n / value; }
};

struct FusedGrid {
  int64_t rows, columns;
  int block_threads;
  /// In a kernel that reduces: a power of two up to a warp, or else whole warps, and a block has whole rows.
  FusedSize row_threads;
  int outer_rank;  ///< the dimensions before the last, at least one
  FusedSize sizes[fused_max_rank - 1];
};

struct FusedView {
  void* data;
  int64_t strides[fused_max_rank - 1];
  int64_t step;   ///< the last stride
  bool in_packs;  ///< whether a pack's elements are neighbours, and aligned
};

/// A kernel's arguments hold only as many views as it has. The host fills the longest form, of which the others are
/// prefixes.
template <int Views>
struct FusedParameters {
  FusedGrid grid;
  IndexGuard guard;
  Dropout masks[fused_max_masks];
  ProgramArguments arguments;
  FusedView views[Views];
};

template <class T>
FG_DEVICE Pack<T, pack_size> as_pack(T value) {
  return make_pack<pack_size>([&](int) { return value; });
}
template <class T>
FG_DEVICE const Pack<T, pack_size>& as_pack(const Pack<T, pack_size>& values) {
  return values;
}

template <class To, class T>
FG_DEVICE To values_as(T value) {
  return convert<To>(value);
}
template <class To, class T>
FG_DEVICE Pack<To, pack_size> values_as(const Stored<T, pack_size>& stored) {
  const auto values = stored.values();
  return make_pack<pack_size>([&](int i) { return convert<To>(values[i]); });
}

/// `Index` is uint32_t if every offset is below 2^31.
template <class Index, int Views>
class FusedThread {
 public:
  /// How many elements of its pack exist. Threads that have none still take part in reductions.
  int count = 0;

  FG_DEVICE FusedThread(const FusedGrid& grid, const FusedView* views) : grid_(grid), views_(views) {
    const Index thread = Index(block_index()) * grid.block_threads + thread_index();
    Index row = grid.row_threads.divide(thread);
    column_ = (thread - row * Index(grid.row_threads.value)) * pack_size;
    has_row_ = row < Index(grid.rows);
    if (has_row_ && column_ < Index(grid.columns)) {
      count = Index(grid.columns) - column_ < pack_size ? int(Index(grid.columns) - column_) : pack_size;
    }
    FG_UNROLL
    for (int v = 0; v < Views; ++v) offsets_[v] = column_ * Index(views[v].step);
    FG_UNROLL_BY(1)
    for (int dim = grid.outer_rank - 1; dim > 0; --dim) {
      const Index rest = grid.sizes[dim].divide(row), position = row - rest * Index(grid.sizes[dim].value);
      FG_UNROLL
      for (int v = 0; v < Views; ++v) offsets_[v] += position * Index(views[v].strides[dim]);
      row = rest;
    }
    FG_UNROLL
    for (int v = 0; v < Views; ++v) offsets_[v] += row * Index(views[v].strides[0]);
  }

  template <class T>
  FG_DEVICE Stored<T, pack_size> load(int view) const {
    if (is_whole(view)) return fetch<pack_size>(address<T>(view, 0));
    Aligned<T, pack_size> elements{};
    FG_UNROLL
    for (int i = 0; i < pack_size; ++i) {
      if (i < count) elements.at[i] = *address<T>(view, i);
    }
    return bit_cast<Stored<T, pack_size>>(elements);
  }
  template <class T>
  FG_DEVICE T load_for_row(int view) const {
    return has_row_ ? *address<T>(view, 0) : T{};
  }

  template <class T, class Values>
  FG_DEVICE void store(int view, const Values& values) const {
    const auto stored = Stored<T, pack_size>::of(as_pack(values));
    if (is_whole(view)) return cuda::store(address<T>(view, 0), stored);
    const auto elements = bit_cast<Aligned<T, pack_size>>(stored);
    FG_UNROLL
    for (int i = 0; i < pack_size; ++i) {
      if (i < count) *address<T>(view, i) = elements.at[i];
    }
  }
  FG_DEVICE bool leads_a_row() const { return has_row_ && column_ == 0; }
  template <class T, class W>
  FG_DEVICE void store_for_row(int view, W value) const {
    if (leads_a_row()) *address<T>(view, 0) = convert<T>(value);
  }
  FG_DEVICE Index offset(int view) const { return offsets_[view]; }

  /// 1 for each element that dropout keeps, and 0 for the others.
  template <class T>
  FG_DEVICE Pack<T, pack_size> mask(int view, const Dropout& dropout) const {
    const DropoutStream stream(dropout.key.get(), 0);
    uint32_t kept = 0;
    if (views_[view].in_packs) {
      const DropoutBits groups[] = {stream.element_group(offsets_[view] / 4),
                                    stream.element_group(offsets_[view] / 4 + 1)};
      FG_UNROLL
      for (int i = 0; i < pack_size; ++i) kept |= dropout.keeps(groups[i / 4], i % 4) ? 1U << i : 0;
    } else {
      FG_UNROLL_BY(1)
      for (int i = 0; i < count; ++i) {
        const Index position = offsets_[view] + i * Index(views_[view].step);
        const auto bits = bit_cast<uint64_t>(stream.element_group(position / 4));
        kept |= dropout.keeps(uint32_t(bits >> position % 4 * 16) & 0xFFFFU) ? 1U << i : 0;
      }
    }
    return make_pack<pack_size>([&](int i) { return T((kept >> i & 1U) != 0 ? 1 : 0); });
  }

  /// Gives every thread of a row the same result, in an order that depends only on the row's length.
  template <class T, class In>
  FG_DEVICE T reduce(Combine combine, const Pack<In, pack_size>& values) const {
    const auto join = [combine](T a, T b) {
      return combine == Combine::max   ? math::formula_maximum{}(a, b)
             : combine == Combine::min ? math::formula_minimum{}(a, b)
                                       : a + b;
    };
    T total = combine == Combine::max ? -math::infinity<T>() : combine == Combine::min ? math::infinity<T>() : T(0);
    FG_UNROLL
    for (int i = 0; i < pack_size; ++i) {
      const T value = convert<T>(values[i]);
      if (i < count) total = join(total, combine == Combine::sum_of_squares ? value * value : value);
    }
    const int threads = int(grid_.row_threads.value);
    for (int step = 1; step < threads && step < warp_size; step *= 2) {
      const T other = shuffle_xor(total, step);
      total = (thread_index() & step) == 0 ? join(total, other) : join(other, total);
    }
    if (threads <= warp_size) return total;

    auto& of_warp = shared_memory<Pack<T, most_row_threads / warp_size>>();
    sync_block();  // the previous reduction has been read
    if (thread_index() % warp_size == 0) of_warp[thread_index() / warp_size] = total;
    sync_block();
    const int first = (thread_index() - int(column_ / pack_size)) / warp_size;
    total = of_warp[first];
    for (int warp = 1; warp < threads / warp_size; ++warp) total = join(total, of_warp[first + warp]);
    return total;
  }

 private:
  FG_DEVICE bool is_whole(int view) const { return count == pack_size && views_[view].in_packs; }
  template <class T>
  FG_DEVICE T* address(int view, int i) const {
    return static_cast<T*>(views_[view].data) + (offsets_[view] + i * Index(views_[view].step));
  }

  const FusedGrid& grid_;
  const FusedView* views_;
  Index offsets_[Views];
  Index column_;
  bool has_row_;
};

}  // namespace flashgrad::detail::cuda
