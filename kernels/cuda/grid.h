// How the general kernels divide their work among threads. These are compiled ahead of time only, so they may use host
// headers.
#pragma once

#include <algorithm>
#include <bit>
#include <initializer_list>

#include "../backend/backend.h"
#include "divisor.h"
#include "fast_math.h"
#include "launch.h"
#include "pack.h"

namespace flashgrad::detail::cuda {

inline constexpr int block_threads = 256;

inline Elements elements(const View& view) { return {view.data, view.dtype}; }

/// Whether every row of the view is a whole number of aligned packs. True for a view that was left out.
inline bool in_packs(const View& view) {
  if (!view) return true;
  const int last = view.shape.size() - 1;
  if (last < 0 || wide(view.dtype) != float32) return false;
  for (int i = 0; i < last; ++i) {
    if (view.shape[i] > 1 && view.strides[i] % pack_size != 0) return false;
  }
  return view.strides[last] == 1 && view.shape[last] % pack_size == 0 && view.is_aligned(16);
}
inline bool in_packs(std::initializer_list<View> views) {
  return std::all_of(views.begin(), views.end(), [](const View& view) { return in_packs(view); });
}

/// The view with one element for each pack of its rows.
inline View counted_in_packs(View view) {
  if (!view) return view;
  view.shape.back() /= pack_size;
  view.strides.back() *= pack_size;
  return view;
}

/// Calls `visit` with a value of the floating type and with the pack size, which is 1 unless `packed`.
template <class Visit>
void with_packs(DType dtype, bool packed, Visit visit) {
  with_floating_type(dtype, [&](auto type) {
    if constexpr (!same_type<decltype(type), double>) {
      if (packed) return visit(type, std::integral_constant<int, pack_size>());
    }
    visit(type, std::integral_constant<int, 1>());
  });
}

/// The least power of two that covers `count`, but no more than `most`.
inline int threads_for(int64_t count, int most) {
  return count >= most ? most : static_cast<int>(std::bit_ceil(static_cast<unsigned>(count)));
}

/// `wanted` blocks, but at most `each` for every SM.
inline int64_t blocks_up_to(int64_t wanted, int each) {
  return std::min(wanted, int64_t{each} * driver::properties().sm_count);
}

/// Calls `body(i)` for every i below `count`.
template <class Body>
struct ForEach : KernelOf<block_threads> {
  int64_t count;
  Body body;

  FG_DEVICE void operator()() const {
    const int64_t step = int64_t{block_count()} * threads;
    for (int64_t i = int64_t{block_index()} * threads + thread_index(); i < count; i += step) body(i);
  }
};

template <class Body>
void for_each(const char* name, int64_t count, const Body& body) {
  launch(name, blocks_up_to(ceil_div<int64_t>(count, block_threads), 32), ForEach<Body>{{}, count, body});
}

/// Where element number i of a shape lies in each of several strided views.
template <int Views>
struct Layout {
  int rank = 0;
  Divisor sizes[Shape::max_rank];
  int64_t strides[Shape::max_rank][Views] = {};

  /// The first view gives the shape.
  explicit Layout(const std::array<View, Views>& views) : rank(views[0].shape.size()) {
    for (int dim = 0; dim < rank; ++dim) {
      sizes[dim] = Divisor(views[0].shape[dim]);
      for (int v = 0; v < Views; ++v) strides[dim][v] = views[v] ? views[v].strides[dim] : 0;
    }
  }

  FG_DEVICE Pack<int64_t, Views> offsets(int64_t i) const {
    Pack<int64_t, Views> found{};
    FG_UNROLL_BY(1)
    for (int dim = rank - 1; dim > 0; --dim) {
      const int64_t position = i % sizes[dim];
      found = make_pack<Views>([&](int v) { return found[v] + position * strides[dim][v]; });
      i = i / sizes[dim];
    }
    return make_pack<Views>([&](int v) { return found[v] + i * strides[0][v]; });
  }
};

/// The threads that share one row. Their number is a power of two, and is at most a warp or else the whole block. Every
/// thread of a warp, or of such a block, must reach each `combine`.
template <int Threads>
struct ThreadGroup {
  int size;

  FG_PORTABLE int per_block() const { return Threads / size; }
  FG_DEVICE int thread_rank() const { return thread_index() & (size - 1); }
  FG_DEVICE int in_block() const { return thread_index() >> count_bits(size - 1); }
  FG_DEVICE int64_t in_grid() const {
    return (int64_t{block_index()} * Threads + thread_index()) >> count_bits(size - 1);
  }

  int64_t blocks_for(int64_t rows) const { return ceil_div<int64_t>(rows, per_block()); }
  /// What `combine` needs for a thread group that is larger than a warp.
  static constexpr size_t shared_bytes = Threads / warp_size * sizeof(double);

  /// An all-reduce: every thread of the group gets the same result.
  template <class T, class Combine>
  FG_DEVICE T combine(T value, Combine both) const {
    value = within_warp(value, size < warp_size ? size : warp_size, both);
    if (size <= warp_size) return value;
    constexpr int warps = Threads / warp_size;
    auto& of_warp = shared_memory<Pack<T, warps>>();
    sync_block();  // the previous result has been read
    if (thread_index() % warp_size == 0) of_warp[thread_index() / warp_size] = value;
    sync_block();
    return within_warp(of_warp[thread_index() % warps], warps, both);
  }
  template <class T>
  FG_DEVICE T sum(T value) const {
    return combine(value, [](T a, T b) { return a + b; });
  }
  /// Several sums of a thread group of at most a warp, whose shuffles overlap.
  template <class T, int N>
  FG_DEVICE Pack<T, N> sum(Pack<T, N> values) const {
    for (int step = size / 2; step > 0; step /= 2) {
      values = make_pack<N>([&](int i) { return values[i] + shuffle_xor(values[i], step); });
    }
    return values;
  }

 private:
  template <class T, class Combine>
  static FG_DEVICE T within_warp(T value, int lanes, Combine both) {
    for (int step = lanes / 2; step > 0; step /= 2) value = both(value, shuffle_xor(value, step));
    return value;
  }
};

}  // namespace flashgrad::detail::cuda
