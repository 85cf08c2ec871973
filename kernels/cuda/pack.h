// A pack is a few neighbouring elements that one thread moves with a vector load or store. Memory-bound kernels reach
// the GPU's bandwidth only when each access takes 16 bytes, and when a thread starts all its loads before it uses the
// first.
#pragma once

#include "platform.h"

namespace flashgrad::detail::cuda {

inline constexpr int pack_size = 8;

/// Values to compute on.
template <class T, int N>
struct Pack {
  T at[N];

  FG_DEVICE T& operator[](int i) { return at[i]; }
  FG_DEVICE const T& operator[](int i) const { return at[i]; }
};

/// The pack whose element i is `make(i)`.
template <int N, class Make>
FG_DEVICE auto make_pack(Make make) {
  Pack<decltype(make(0)), N> pack;
  FG_UNROLL
  for (int i = 0; i < N; ++i) pack[i] = make(i);
  return pack;
}

template <class T, bool InPairs>
struct Part {
  using type = T;
};
template <class T>
struct Part<T, true> {
  using type = uint32_t;
};

/// N elements as they lie in memory. Until it is converted, nothing waits for its load, and 16-bit values take half the
/// registers.
template <class T, int N>
struct alignas(Aligned<T, N>) Stored {
  static constexpr bool in_pairs = is_half_type<T> && N % 2 == 0;
  Pack<typename Part<T, in_pairs>::type, in_pairs ? N / 2 : N> parts;

  FG_DEVICE Pack<Wide<T>, N> values() const {
    return make_pack<N>([&](int i) {
      if constexpr (in_pairs) {
        return unpack_pair<T>(parts[i / 2], i % 2);
      } else {
        return convert<Wide<T>>(parts[i]);
      }
    });
  }

  template <class W>
  static FG_DEVICE Stored of(const Pack<W, N>& values) {
    if constexpr (in_pairs) {
      return {make_pack<N / 2>(
          [&](int i) { return pack_pair<T>(convert<float>(values[2 * i]), convert<float>(values[2 * i + 1])); })};
    } else {
      return {make_pack<N>([&](int i) { return convert<T>(values[i]); })};
    }
  }
};

template <int N, class T>
FG_DEVICE Stored<T, N> fetch(const T* from) {
  return *reinterpret_cast<const Stored<T, N>*>(from);
}
template <int N, class T>
FG_DEVICE Pack<Wide<T>, N> load(const T* from) {
  return fetch<N>(from).values();
}
template <int N, class T>
FG_DEVICE void store(T* to, const Stored<T, N>& stored) {
  *reinterpret_cast<Stored<T, N>*>(to) = stored;
}
template <int N, class T, class W>
FG_DEVICE void store(T* to, const Pack<W, N>& values) {
  store(to, Stored<T, N>::of(values));
}

/// Memory whose dtype is known only at run time, which spares a kernel for each dtype. All threads take the same
/// branch. Packs of more than one element are for float32 and the 16-bit type that the kernel names.
struct Elements {
  void* data = nullptr;
  DType dtype = float32;

  template <class W, int N, class Half>
  FG_DEVICE Pack<W, N> read(int64_t offset) const {
    Pack<W, N> values{};
    with_type<N, Half>([&](auto type) {
      const auto stored = load<N>(static_cast<const decltype(type)*>(data) + offset);
      values = make_pack<N>([&](int i) { return convert<W>(stored[i]); });
    });
    return values;
  }
  template <class W>
  FG_DEVICE W read(int64_t offset) const {
    return read<W, 1, void>(offset)[0];
  }

  template <class Half, class W, int N>
  FG_DEVICE void write(int64_t offset, const Pack<W, N>& values) const {
    with_type<N, Half>([&](auto type) { store(static_cast<decltype(type)*>(data) + offset, values); });
  }
  template <class W>
  FG_DEVICE void write(int64_t offset, W value) const {
    write<void>(offset, Pack<W, 1>{{value}});
  }

  /// The same for elements that lie `stride` apart.
  template <class W, int N, class Half>
  FG_DEVICE Pack<W, N> read(int64_t offset, int64_t stride) const {
    if (stride == 1) return read<W, N, Half>(offset);
    Pack<W, N> values{};
    with_type<N, Half>([&](auto type) {
      const auto* first = static_cast<const decltype(type)*>(data) + offset;
      values = make_pack<N>([&](int i) { return convert<W>(load<1>(first + i * stride)[0]); });
    });
    return values;
  }
  template <class Half, class W, int N>
  FG_DEVICE void write(int64_t offset, int64_t stride, const Pack<W, N>& values) const {
    if (stride == 1) return write<Half>(offset, values);
    with_type<N, Half>([&](auto type) {
      FG_UNROLL
      for (int i = 0; i < N; ++i)
        store(static_cast<decltype(type)*>(data) + offset + i * stride, Pack<W, 1>{{values[i]}});
    });
  }

 private:
  template <int N, class Half, class Visit>
  FG_DEVICE void with_type(Visit visit) const {
    if constexpr (N == 1) {
      with_stored_type(dtype, visit);
    } else if (dtype == half_dtype<Half>) {
      visit(Half{});
    } else {
      visit(float{});
    }
  }
};

}  // namespace flashgrad::detail::cuda
