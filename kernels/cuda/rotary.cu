// RoPE. A thread group takes one head, and each thread a pack from either half of it.
#include "grid.h"

namespace flashgrad::detail::cuda {
namespace {

template <class T, int N, bool Backward>
struct Rotary : KernelOf<block_threads, sizeof(T) == 2 && N != 1 ? 4 : 1> {
  using W = Wide<T>;
  struct Halves {
    Pack<W, N> low, high;
  };
  /// A thread's part of a head. A rotation keeps the norm, so forward needs only the rotated values.
  struct Part {
    Halves rotated;              ///< x, or in backward dout
    Stored<T, N> x_low, x_high;  ///< only in backward

    FG_DEVICE Halves x() const { return {x_low.values(), x_high.values()}; }
  };

  T* out;
  const T *source, *x;  ///< `source` is what is rotated
  const W* cos_sin;
  Layout<3> layout;  ///< of the heads in out, source and x
  int64_t count, rotated_heads;
  int half;
  W per_element, eps;  ///< the first is 1 over a head's size
  bool normalize;
  ThreadGroup<block_threads> group;

  /// The gradient is rotated the other way.
  static FG_DEVICE Halves rotate(const Halves& v, const Pack<W, N>& cos, const Pack<W, N>& sin) {
    constexpr W sign = Backward ? -1 : 1;
    return {make_pack<N>([&](int k) { return v.low[k] * cos[k] - v.high[k] * (sign * sin[k]); }),
            make_pack<N>([&](int k) { return v.high[k] * cos[k] + v.low[k] * (sign * sin[k]); })};
  }

  static FG_DEVICE W dot(const Halves& a, const Halves& b) {
    W total = 0;
    FG_UNROLL
    for (int k = 0; k < N; ++k) total += a.low[k] * b.low[k] + a.high[k] * b.high[k];
    return total;
  }

  FG_DEVICE void operator()() const {
    const int64_t token = group.in_grid() / layout.sizes[2];
    const int64_t head = group.in_grid() % layout.sizes[2];
    const int64_t row = token / layout.sizes[1];
    const int64_t step = token % layout.sizes[1];
    const auto offset = [&](int view) {
      return row * layout.strides[0][view] + step * layout.strides[1][view] + head * layout.strides[2][view];
    };
    const int end = group.in_grid() < count ? half : 0;
    const bool rotated = head < rotated_heads;
    const bool scaled = normalize && rotated;

    const auto read = [&](int i) {
      Part part{};
      if (i >= end) return part;
      const auto low = fetch<N>(source + offset(1) + i);
      const auto high = fetch<N>(source + offset(1) + half + i);
      if (Backward && scaled) {
        part.x_low = fetch<N>(x + offset(2) + i);
        part.x_high = fetch<N>(x + offset(2) + half + i);
      }
      const auto cos = load<N>(cos_sin + step * 2 * half + i);
      const auto sin = load<N>(cos_sin + step * 2 * half + half + i);
      const Halves values = {low.values(), high.values()};
      part.rotated = rotated ? rotate(values, cos, sin) : values;
      return part;
    };

    // The first pass leaves its last part in registers, and the second goes back from there. Most heads have one part
    // for each thread, and so are read once.
    const int stride = group.size * N;
    int i = group.thread_rank() * N;
    Part part = read(i);
    Pack<W, Backward ? 2 : 1> sums{};  // x . x, and x . g
    for (;; part = read(i += stride)) {
      const Halves v = Backward ? part.x() : part.rotated;
      sums[0] += dot(v, v);
      if constexpr (Backward) sums[1] += dot(v, part.rotated);
      if (i + stride >= end) break;
    }
    if (normalize) sums = group.sum(sums);

    // With n = scale * x and g the gradient of n, the gradient of x is scale * g - along * x.
    const W scale = scaled ? 1 / math::sqrt(sums[0] * per_element + eps) : W(1);
    W along = 0;
    if constexpr (Backward) along = scaled ? sums[1] * per_element * scale * scale * scale : W(0);
    const auto result = [&](const Pack<W, N>& g, const Pack<W, N>& v) {
      return make_pack<N>([&](int k) { return Backward ? scale * g[k] - along * v[k] : scale * g[k]; });
    };
    for (; i < end; part = read(i -= stride)) {
      store(out + offset(0) + i, result(part.rotated.low, part.x().low));
      store(out + offset(0) + half + i, result(part.rotated.high, part.x().high));
      if (i < stride) break;
    }
  }
};

}  // namespace

void CudaBackend::rotary(const RotaryArgs& args) {
  if (args.out.numel() == 0) return;
  const auto half = static_cast<int>(args.out.shape[3] / 2);
  View heads = args.out;
  heads.shape.erase(3);
  const View& source = args.dout ? args.dout : args.x;
  const bool packed = half % pack_size == 0 && in_packs({args.out, args.x, args.dout, args.cos_sin});
  with_packs(args.out.dtype, packed, [&](auto type, auto n) {
    using T = decltype(type);
    using W = Wide<T>;
    const ThreadGroup<block_threads> group{threads_for(half / n, warp_size)};
    const auto run = [&](auto backward) {
      launch("rotary", group.blocks_for(heads.numel()),
             Rotary<T, decltype(n)::value, backward>{{},
                                                     args.out.as<T>(),
                                                     source.as<T>(),
                                                     args.x.as<T>(),
                                                     args.cos_sin.as<W>(),
                                                     Layout<3>({heads, source, args.x}),
                                                     heads.numel(),
                                                     args.rotated_heads,
                                                     half,
                                                     1 / static_cast<W>(args.out.shape[3]),
                                                     static_cast<W>(args.eps),
                                                     args.normalize,
                                                     group});
    };
    args.dout ? run(std::true_type()) : run(std::false_type());
  });
}

}  // namespace flashgrad::detail::cuda
