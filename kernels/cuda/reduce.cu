// Reductions and scans along the middle of [outer, n, inner]. Both combine in a fixed order.
#include <optional>

#include "elementwise/row_reduction.h"
#include "grid.h"

namespace flashgrad::detail::cuda {
namespace {

template <class T, int N, class Half = void>
struct Summing {
  static constexpr int width = N;
  using Partial = Pack<T, N>;
  Elements out, in;
  bool squares;
  bool folds = false;  ///< whether the elements of a pack belong to one sum

  FG_DEVICE Partial none() const { return {}; }
  FG_DEVICE Partial read(int64_t offset, int64_t /*position*/) const {
    const Partial x = in.read<T, N, Half>(offset);
    return squares ? make_pack<N>([&](int i) { return x[i] * x[i]; }) : x;
  }
  FG_DEVICE Partial merge(const Partial& a, const Partial& b) const {
    return make_pack<N>([&](int i) { return a[i] + b[i]; });
  }
  FG_DEVICE void write(int64_t offset, const Partial& total) const {
    if (N == 1 || !folds) return out.write<Half>(offset, total);
    T sum = 0;
    FG_UNROLL
    for (int i = 0; i < N; ++i) sum += total[i];
    out.write(offset / N, sum);
  }
};

template <class T>
struct Choosing {
  static constexpr int width = 1;
  struct Partial {
    T value;
    int64_t position;  ///< negative for none
  };
  Elements out, in;
  int64_t* positions;
  const int64_t* earlier_positions;  ///< when `in` holds the choices of a first pass
  bool largest;

  FG_DEVICE Partial none() const { return {T(0), -1}; }
  FG_DEVICE Partial read(int64_t offset, int64_t position) const {
    return {in.read<T>(offset), earlier_positions != nullptr ? earlier_positions[offset] : position};
  }
  FG_DEVICE bool beats(T a, T b) const { return a != a ? b == b : largest ? a > b : a < b; }
  FG_DEVICE Partial merge(const Partial& a, const Partial& b) const {
    if (a.position < 0 || b.position < 0) return a.position < 0 ? b : a;
    return beats(b.value, a.value) || (!beats(a.value, b.value) && b.position < a.position) ? b : a;
  }
  FG_DEVICE void write(int64_t offset, const Partial& best) const {
    out.write(offset, best.value);
    if (positions != nullptr) positions[offset] = best.position;
  }
};

/// A block is a box of threads: `across` along inner, `deep` along n, and the rest along outer. A long n is cut into
/// chunks, so that the result is [outer, chunks, inner].
struct Tiling {
  int64_t outer, n, inner;
  int across, deep;  ///< powers of two
  int64_t chunk = 0;
  Divisor column_blocks, chunks;

  Tiling(const Shape& shape, int width) : outer(shape[0]), n(shape[1]), inner(shape[2]) {
    // Rows of 128 bytes or so are enough for full memory transactions.
    across = threads_for(inner / width, n >= 32 ? warp_size / std::min(width, 4) : block_threads);
    // A small tensor's time is the latency of each thread's reads, one after another.
    if (n >= 128 && outer * n * inner <= 1 << 18) across = std::min(across, 8 / width);
    deep = threads_for(ceil_div<int64_t>(n, 4), block_threads / across);
    // Threads that a short `outer` would leave idle go along inner instead.
    across =
        std::max(across, threads_for(inner / width, block_threads / deep / threads_for(outer, block_threads / deep)));
    column_blocks = Divisor(ceil_div<int64_t>(inner / width, across));
    const int64_t blocks = column_blocks.value() * ceil_div<int64_t>(outer, lines());
    // A second pass costs as much as a dozen reads. Where there is one anyway, a thread reads four times.
    const int64_t pieces = n < deep * 16 ? 1 : blocks_up_to(blocks * (n / (deep * 4)), 8) / blocks;
    chunk = std::max<int64_t>(ceil_div(n, std::max<int64_t>(pieces, 1)), 1);
    chunks = Divisor(std::max<int64_t>(ceil_div(n, chunk), 1));
  }

  int lines() const { return block_threads / (across * deep); }
  int64_t blocks() const { return column_blocks.value() * ceil_div<int64_t>(outer * chunks.value(), lines()); }
};

template <class Rule>
struct Reduce : KernelOf<block_threads> {
  using Partial = typename Rule::Partial;
  using Shared = Pack<Partial, block_threads>;
  Tiling tiling;
  Rule rule;

  FG_DEVICE void operator()() const {
    const Tiling& t = tiling;
    const int thread = thread_index();
    const int depth = (thread >> count_bits(t.across - 1)) & (t.deep - 1);
    const int64_t column = (block_index() % t.column_blocks * t.across + (thread & (t.across - 1))) * Rule::width;
    const int64_t line = (block_index() / t.column_blocks * threads + thread) >> count_bits(t.across * t.deep - 1);
    const bool active = column < t.inner && line < t.outer * t.chunks.value();

    const int64_t first = line % t.chunks * t.chunk;
    const int64_t last = !active ? 0 : first + t.chunk < t.n ? first + t.chunk : t.n;
    const int64_t origin = line / t.chunks * t.n * t.inner + column;
    Partial partial = rule.none();
    for (int64_t i = first + depth; i < last; i += t.deep) {
      partial = rule.merge(partial, rule.read(origin + i * t.inner, i));
    }

    auto& partials = shared_memory<Shared>();
    for (int half = t.deep / 2; half > 0; half /= 2) {
      // Each slot is written once, by a thread that then drops out, so one barrier a round is enough.
      if (depth >= half && depth < 2 * half) partials[thread] = partial;
      sync_block();
      if (depth < half) partial = rule.merge(partial, partials[thread + half * t.across]);
    }
    if (active && depth == 0) rule.write(line * t.inner + column, partial);
  }
};

template <class Rule>
void run(const Tiling& tiling, const Rule& rule) {
  launch("reduce", tiling.blocks(), Reduce<Rule>{{}, tiling, rule}, sizeof(typename Reduce<Rule>::Shared));
}

void reduce_in_passes(const ReduceArgs& args, const int64_t* earlier_positions) {
  const bool squares = args.combine == Combine::sum_of_squares;
  const bool sums = squares || args.combine == Combine::sum;
  const DType compute = wide(squares ? args.out.dtype : args.in.dtype);
  const bool may_pack = sums && compute == float32;
  View in = args.in;
  // A sum along rows is a sum of their packs.
  const bool folded = may_pack && in.shape[2] == 1 && in_packs(reshaped(in, in.shape.sub(0, 2)));
  if (folded) in = reshaped(in, {in.shape[0], in.shape[1] / pack_size, pack_size});
  const bool packed = folded || (may_pack && in_packs({in, args.out}));
  const Tiling tiling(in.shape, packed ? pack_size : 1);

  View out = args.out;
  View positions = args.positions;
  std::optional<Scratch> partials;
  std::optional<Scratch> partial_positions;
  if (tiling.chunks.value() > 1) {
    const Shape shape = {tiling.outer, tiling.chunks.value(), args.in.shape[2]};
    out = partials.emplace(Device::cuda, shape, compute).view;
    if (!sums) positions = partial_positions.emplace(Device::cuda, shape, int64).view;
  }

  with_wide_type(compute, [&](auto type) {
    using T = decltype(type);
    if (packed) {
      return with_half_type(is_half(in.dtype) ? in.dtype : out.dtype, [&](auto half) {
        run(tiling, Summing<float, pack_size, decltype(half)>{elements(out), elements(in), squares, folded});
      });
    }
    if (sums) return run(tiling, Summing<T, 1>{elements(out), elements(in), squares});
    run(tiling, Choosing<T>{elements(out), elements(in), positions.as<int64_t>(), earlier_positions,
                            args.combine == Combine::max});
  });
  if (partials)
    reduce_in_passes({sums ? Combine::sum : args.combine, args.out, args.positions, out}, positions.as<int64_t>());
}

/// A thread group walks along one line, and scans a piece of its own size at each step. With factors, a piece maps the
/// total before it to factor * before + total, and two such maps compose into one.
template <class T, bool HasFactors>
struct Scan : KernelOf<block_threads> {
  Elements out, in;
  int64_t lines, n, inner;
  bool reverse;
  ThreadGroup<block_threads> group;
  Elements factors;

  FG_DEVICE void operator()() const {
    const int64_t line = group.in_grid();
    const int64_t origin = line / inner * n * inner + line % inner;
    const int lane = thread_index() % warp_size;
    const bool adds = !HasFactors || in.data != nullptr;
    T carried = adds ? 0 : 1;
    for (int64_t start = 0; start < n; start += group.size) {
      const int64_t i = start + group.thread_rank();
      const bool active = line < lines && i < n;
      const int64_t offset = origin + (reverse ? n - 1 - i : i) * inner;
      T total = active && adds ? in.read<T>(offset) : T(0);
      T factor = HasFactors && active && (i > 0 || !adds) ? factors.read<T>(offset + (reverse ? inner : 0)) : T(1);
      for (int step = 1; step < group.size; step *= 2) {
        const int from = (lane - step) & (warp_size - 1);
        const T before = shuffle(total, from);
        const T earlier_factor = HasFactors ? shuffle(factor, from) : T(1);
        if (group.thread_rank() < step) continue;
        total += factor * before;
        factor *= earlier_factor;
      }
      // Zero times an infinite factor would be NaN, so what is known to be zero is left out.
      if (!HasFactors || (adds && start > 0)) total += factor * carried;
      if (!adds) total = factor * carried;
      if (active) out.write(offset, total);
      carried = group.size == 1 ? total : shuffle(total, lane | (group.size - 1));
    }
  }
};

}  // namespace

void CudaBackend::reduce(const ReduceArgs& args) {
  if (args.out.numel() == 0) return;
  args.is_along_short_rows() ? reduce_short_rows(args) : reduce_in_passes(args, nullptr);
}

void CudaBackend::scan(const ScanArgs& args) {
  if (args.out.numel() == 0) return;
  const int64_t n = args.out.shape[1];
  const int64_t inner = args.out.shape[2];
  const int64_t lines = args.out.shape[0] * inner;
  const ThreadGroup<block_threads> group{inner == 1 ? threads_for(n, warp_size) : 1};
  const auto run = [&](auto type, auto has_factors) {
    launch(
        "scan", group.blocks_for(lines),
        Scan<decltype(type), decltype(has_factors)::value>{
            {}, elements(args.out), elements(args.in), lines, n, inner, args.reverse, group, elements(args.factors)});
  };
  const auto run_in = [&](auto type) { args.factors ? run(type, std::true_type()) : run(type, std::false_type()); };
  // In float64, so that a long float32 sum does not stall.
  is_floating(args.out.dtype) ? run_in(double{}) : run_in(int64_t{});
}

}  // namespace flashgrad::detail::cuda
