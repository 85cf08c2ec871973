#pragma once

#include "../portable/random.h"
#include "pack.h"

namespace flashgrad::detail::cuda {

/// A plain tensor's dropout mask, as one thread applies it.
template <class W>
class DropoutMask {
 public:
  FG_DEVICE explicit DropoutMask(const Dropout& dropout)
      : dropout_(dropout), stream_(dropout.key.get(), 0), scale_(static_cast<W>(dropout.scale)) {}

  /// Drops and scales the elements from `first` on, which is a multiple of N.
  template <int N>
  FG_DEVICE Pack<W, N> operator()(const Pack<W, N>& values, int64_t first) const {
    if (!dropout_.active()) return values;
    const auto groups = make_pack<(N + 3) / 4>([&](int group) { return stream_.element_group((first >> 2) + group); });
    return make_pack<N>([&](int i) {
      // A shift, since indexing by a variable would put the bits in local memory.
      const uint64_t bits = uint64_t{groups[i / 4].word[1]} << 32 | groups[i / 4].word[0];
      const int entry = N == 1 ? static_cast<int>(first & 3) : i % 4;
      return dropout_.keeps(static_cast<uint32_t>(bits >> (16 * entry)) & 0xFFFFU) ? values[i] * scale_ : W(0);
    });
  }

 private:
  const Dropout& dropout_;
  DropoutStream stream_;
  W scale_;
};

}  // namespace flashgrad::detail::cuda
