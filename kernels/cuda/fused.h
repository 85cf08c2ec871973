// The kernel around a user's printed elementwise expression, which fused.cu completes and compiles on demand.
#pragma once

#include "../portable/program.h"
#include "index_error.h"

namespace flashgrad::detail::cuda {

/// Strided views of one shape, which a thread takes a run of neighbouring elements at a time.
struct FusedLayout {
  static constexpr int max_rank = 8;
  static constexpr int max_views = 24;
  /// The length of a run where the views allow it; otherwise it is 1.
  static constexpr int long_run = 4;

  int64_t runs;
  int rank;
  int64_t sizes[max_rank];  ///< the last counts runs
  int64_t strides[max_views][max_rank];
  void* data[max_views];
};

struct FusedKernel : KernelOf<256> {
  FusedLayout layout;
  ProgramArguments arguments;
  IndexGuard guard;
};

/// Where run number `index` starts in each view.
template <int Views, int Length>
class RunPlace {
 public:
  FG_DEVICE RunPlace(const FusedLayout& layout, int64_t index) : layout_(layout) {
    int64_t step = Length;
    for (int dim = layout.rank - 1; dim >= 0; --dim, step = 1) {
      const int64_t outer = dim == 0 ? 0 : index / layout.sizes[dim];
      const int64_t position = (index - outer * layout.sizes[dim]) * step;
      FG_UNROLL
      for (int view = 0; view < Views; ++view) offsets_[view] += position * layout.strides[view][dim];
      index = outer;
    }
  }

  template <class T>
  FG_DEVICE Aligned<T, Length> load(int view) const {
    const T* first = static_cast<const T*>(layout_.data[view]) + offsets_[view];
    if (layout_.strides[view][layout_.rank - 1] != 0) return *reinterpret_cast<const Aligned<T, Length>*>(first);
    Aligned<T, Length> repeated;
    FG_UNROLL
    for (T& element : repeated.at) element = *first;
    return repeated;
  }

  template <class T>
  FG_DEVICE void store(int view, const Aligned<T, Length>& run) const {
    *reinterpret_cast<Aligned<T, Length>*>(static_cast<T*>(layout_.data[view]) + offsets_[view]) = run;
  }

 private:
  const FusedLayout& layout_;
  int64_t offsets_[Views] = {};
};

}  // namespace flashgrad::detail::cuda
