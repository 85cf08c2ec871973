// Rotary positions. A team takes one head, and each thread a pack from either half of it.
#include "grid.h"

namespace flashgrad::detail::cuda {
namespace {

template <class T, int N>
struct Rotary : KernelOf<block_threads> {
  using W = Wide<T>;
  struct Halves {
    Pack<W, N> low, high;
  };

  T* out;
  const T *x, *dout;
  const W* turns;
  Layout<3> layout;  ///< of the heads in out, x and dout
  int64_t count, half, rotated_heads;
  W eps;
  bool normalize;
  Team<block_threads> team;

  FG_DEVICE Halves read(const T* head, int64_t i) const { return {load<N>(head + i), load<N>(head + half + i)}; }

  /// The gradient turns the other way.
  FG_DEVICE Halves turn(const Halves& v, const W* angles, int64_t i) const {
    const auto cos = load<N>(angles + i);
    const auto sin = load<N>(angles + half + i);
    const W sign = dout != nullptr ? -1 : 1;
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
    const bool exists = team.in_grid() < count;
    const int64_t head = exists ? team.in_grid() : 0;
    const auto offsets = layout.offsets(head);
    const int64_t token = head / layout.sizes[2];
    const bool turned = head - token * layout.sizes[2] < rotated_heads;
    const W* angles = turns + token % layout.sizes[1] * 2 * half;
    const T* values = x + offsets[1];
    const T* source = dout != nullptr ? dout + offsets[2] : values;

    // With n = scale * x and g the gradient of n, the gradient of x is scale * g - along * x.
    W scale = 1;
    W along = 0;
    if (normalize) {
      W squares = 0;
      for (int64_t i = team.member() * N; turned && i < half; i += team.size * N) {
        const Halves v = read(values, i);
        if (dout != nullptr) along += dot(v, turn(read(source, i), angles, i));
        squares += dot(v, v);
      }
      const auto size = static_cast<W>(2 * half);
      scale = 1 / math::sqrt(team.sum(squares) / size + eps);
      if (dout != nullptr) along = team.sum(along) / size * scale * scale * scale;
    }

    for (int64_t i = team.member() * N; exists && i < half; i += team.size * N) {
      Halves result = read(source, i);
      if (turned) {
        const Halves g = turn(result, angles, i);
        const Halves v = normalize && dout != nullptr ? read(values, i) : Halves{};
        result = {make_pack<N>([&](int k) { return scale * g.low[k] - along * v.low[k]; }),
                  make_pack<N>([&](int k) { return scale * g.high[k] - along * v.high[k]; })};
      }
      store(out + offsets[0] + i, result.low);
      store(out + offsets[0] + half + i, result.high);
    }
  }
};

}  // namespace

void CudaBackend::rotary(const RotaryArgs& args) {
  if (args.out.numel() == 0) return;
  const int64_t half = args.out.shape[3] / 2;
  View heads = args.out;
  heads.shape.erase(3);
  const bool packed = half % pack_size == 0 && in_packs({args.out, args.x, args.dout, args.turns});
  with_packs(args.out.dtype, packed, [&](auto type, auto n) {
    using T = decltype(type);
    using W = Wide<T>;
    const Team<block_threads> team{threads_for(half / n, warp_size)};
    launch("rotary", team.blocks_for(heads.numel()),
           Rotary<T, n>{{},
                        args.out.as<T>(),
                        args.x.as<T>(),
                        args.dout.as<T>(),
                        args.turns.as<W>(),
                        Layout<3>({heads, args.x, args.dout}),
                        heads.numel(),
                        half,
                        args.rotated_heads,
                        static_cast<W>(args.eps),
                        args.normalize,
                        team});
  });
}

}  // namespace flashgrad::detail::cuda
