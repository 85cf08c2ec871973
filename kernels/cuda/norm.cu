// Layer and RMS normalisation, with the residual sum and its dropout. A thread group of up to one warp takes a row.
#include "dropout_mask.h"
#include "grid.h"
#include "warp.h"

namespace flashgrad::detail::cuda {
namespace {

using RowGroup = ThreadGroup<block_threads>;

/// The columns of a row that one thread takes. Up to `Held` packs stay in registers. If that is 0, they are read
/// again for each pass.
template <int N, int Held>
struct Columns {
  int64_t width;  ///< 0 for a thread group that has no row
  RowGroup group;

  /// Calls `visit` with each pack's slot and first column.
  template <class Visit>
  FG_DEVICE void each(Visit visit) const {
    if constexpr (Held > 0) {
      FG_UNROLL
      for (int slot = 0; slot < Held; ++slot) {
        const int column = (slot * group.size + group.thread_rank()) * N;
        if (column < static_cast<int>(width)) visit(slot, column);
      }
    } else {
      for (int64_t column = group.thread_rank() * N; column < width; column += group.size * N) visit(0, column);
    }
  }
};

/// One thread's part of a row. A row that was left out reads as zeros.
template <class T, int N, int Held>
class Row {
 public:
  FG_DEVICE Row(const T* tensor, int64_t origin, const Columns<N, Held>& columns)
      : data_(tensor != nullptr ? tensor + origin : nullptr) {
    if (Held > 0 && data_ != nullptr) columns.each([&](int slot, auto at) { held_[slot] = fetch<N>(data_ + at); });
  }

  FG_DEVICE Pack<Wide<T>, N> operator()(int slot, int64_t column) const {
    return (Held > 0 || data_ == nullptr ? held_[slot] : fetch<N>(data_ + column)).values();
  }
  /// Later reads come from `row`, once the thread has `set` each of its packs there.
  FG_DEVICE void move_to(const T* row) { data_ = row; }
  FG_DEVICE void set(T* row, int slot, int64_t column, const Pack<Wide<T>, N>& values) {
    held_[slot] = Stored<T, N>::of(values);
    store(row + column, held_[slot]);
  }

 private:
  const T* data_;
  Stored<T, N> held_[Held > 0 ? Held : 1] = {};
};

template <int N, class W>
FG_DEVICE Pack<W, N> load_or(const W* vector, int64_t column, W otherwise) {
  return vector != nullptr ? load<N>(vector + column) : make_pack<N>([&](int) { return otherwise; });
}

template <class T, int N, int Held>
struct Norm : KernelOf<block_threads, sizeof(T) == 2 && Held == 3 ? 4 : 2> {
  using W = Wide<T>;
  T *out, *sum;
  W* statistics;
  const T *input, *input_branch;
  const W *weight, *bias;
  int64_t rows, width;
  W eps;
  bool rms;
  Dropout dropout;
  RowGroup group;

  FG_DEVICE void operator()() const {
    // The kernel before this one wrote the last rows last, so they are the likeliest to be in the cache.
    const bool exists = group.in_grid() < rows;
    const int64_t row = exists ? rows - 1 - group.in_grid() : 0;
    const int64_t origin = row * width;
    const Columns<N, Held> columns{exists ? width : 0, group};
    Row<T, N, Held> x(input, origin, columns);
    if (input_branch != nullptr) {
      const Row<T, N, Held> branch(input_branch, origin, columns);
      const DropoutMask<W> drop(dropout);
      columns.each([&](int slot, auto column) {
        const auto a = x(slot, column);
        const auto b = drop(branch(slot, column), origin + column);
        x.set(sum + origin, slot, column, make_pack<N>([&](int i) { return a[i] + b[i]; }));
      });
      x.move_to(sum + origin);
    }

    const auto average = [&](auto term) {
      W total = 0;
      columns.each([&](int slot, auto column) {
        const auto values = x(slot, column);
        FG_UNROLL
        for (int i = 0; i < N; ++i) total += term(values[i]);
      });
      return group.sum(total) / static_cast<W>(width);
    };
    // In a row with a large mean, the first sum loses digits, so a second pass corrects it.
    const W first_mean = rms ? W(0) : average([](W value) { return value; });
    const W mean = rms ? W(0) : first_mean + average([&](W value) { return value - first_mean; });
    const W scale = 1 / math::sqrt(average([&](W value) { return (value - mean) * (value - mean); }) + eps);
    if (exists && group.thread_rank() == 0) store(statistics + 2 * row, Pack<W, 2>{{mean, scale}});

    columns.each([&](int slot, auto column) {
      const auto values = x(slot, column);
      const auto gain = load_or<N>(weight, column, W(1));
      const auto shift = load_or<N>(bias, column, W(0));
      store(out + origin + column,
            make_pack<N>([&](int i) { return (values[i] - mean) * scale * gain[i] + shift[i]; }));
    });
  }
};

/// With n the normalised x and g = dout * weight, dx = scale * (g - mean(g) - n * mean(g n)); RMS has no mean(g).
///
/// Each thread group keeps running sums of its rows' dweight and dbias. If rows are held, these lie in shared memory,
/// and a block leaves their total in `partials`; otherwise they lie in `partials` from the start.
template <class T, int N, int Held>
struct NormBackward : KernelOf<block_threads, sizeof(T) == 2 ? 2 : 1> {
  using W = Wide<T>;
  T *dx, *dbranch;
  W* partials[2];  ///< of dweight and dbias, where wanted
  const T *input_dout, *input_dsum, *input;
  const W *weight, *statistics;
  int64_t rows, width;
  bool rms;
  Dropout dropout;
  RowGroup group;

  FG_DEVICE void operator()() const {
    W* const sums[2] = {sums_of(0, group.in_block()), sums_of(1, group.in_block())};
    Columns<N, Held>{width, group}.each([&](int, auto column) {
      if (partials[0] != nullptr) store(sums[0] + column, Pack<W, N>{});
      if (partials[1] != nullptr) store(sums[1] + column, Pack<W, N>{});
    });
    const DropoutMask<W> drop(dropout);
    const int64_t step = int64_t{block_count()} * group.per_block();
    for (int64_t first = int64_t{block_index()} * group.per_block(); first < rows; first += step) {
      one_row(first + group.in_block(), sums, drop);
    }
    if constexpr (Held > 0) {
      sync_block();
      if (partials[0] != nullptr) add_up_groups(0);
      if (partials[1] != nullptr) add_up_groups(1);
    }
  }

  FG_DEVICE W* sums_of(int which, int group_in_block) const {
    if (partials[which] == nullptr) return nullptr;
    if (Held == 0) return partials[which] + group.in_grid() * width;
    const int skipped = which == 1 && partials[0] != nullptr ? group.per_block() : 0;
    return &shared_memory<W>() + (skipped + group_in_block) * static_cast<int>(width);
  }

  FG_DEVICE void add_up_groups(int which) const {
    for (int column = thread_index(); column < width; column += block_threads) {
      W total = 0;
      for (int t = 0; t < group.per_block(); ++t) total += sums_of(which, t)[column];
      partials[which][block_index() * width + column] = total;
    }
  }

  static FG_DEVICE void accumulate(W* sums, const Pack<W, N>& terms) {
    const auto before = load<N>(sums);
    store(sums, make_pack<N>([&](int i) { return before[i] + terms[i]; }));
  }

  FG_DEVICE void one_row(int64_t row, W* const (&sums)[2], const DropoutMask<W>& drop) const {
    const int64_t origin = row * width;
    const Columns<N, Held> columns{row < rows ? width : 0, group};
    const Row<T, N, Held> x(input, origin, columns);
    const Row<T, N, Held> dout(input_dout, origin, columns);
    const Row<T, N, Held> dsum(input_dsum, origin, columns);
    const auto mean_and_scale = load<2>(statistics + (row < rows ? 2 * row : 0));
    const W scale = mean_and_scale[1];
    const auto normalized = [&](int slot, int64_t column) {
      const auto values = x(slot, column);
      return make_pack<N>([&](int i) { return (values[i] - mean_and_scale[0]) * scale; });
    };

    W mean_g = 0;
    W mean_gn = 0;
    columns.each([&](int slot, auto column) {
      const auto n = normalized(slot, column);
      const auto d = dout(slot, column);
      const auto gain = load_or<N>(weight, column, W(1));
      FG_UNROLL
      for (int i = 0; i < N; ++i) {
        mean_g += d[i] * gain[i];
        mean_gn += d[i] * gain[i] * n[i];
      }
      if (partials[0] != nullptr) accumulate(sums[0] + column, make_pack<N>([&](int i) { return d[i] * n[i]; }));
      if (partials[1] != nullptr) accumulate(sums[1] + column, d);
    });
    mean_g = rms ? W(0) : group.sum(mean_g) / static_cast<W>(width);
    mean_gn = group.sum(mean_gn) / static_cast<W>(width);

    columns.each([&](int slot, auto column) {
      const auto n = normalized(slot, column);
      const auto d = dout(slot, column);
      const auto gain = load_or<N>(weight, column, W(1));
      const auto through = dsum(slot, column);
      const auto result =
          make_pack<N>([&](int i) { return scale * (d[i] * gain[i] - mean_g - n[i] * mean_gn) + through[i]; });
      store(dx + origin + column, result);
      if (dbranch != nullptr) store(dbranch + origin + column, drop(result, origin + column));
    });
  }
};

/// Adds up the rows of NormBackward's partial sums. They are few, so latency dominates: a thread starts all its loads
/// before it adds the first, which the general reduction, with its run-time dtypes, cannot do.
template <class W>
struct AddPartials : KernelOf<block_threads> {
  static constexpr int columns = block_threads / warp_size;  ///< of a block, with a warp's worth of threads down each
  static constexpr int loads = 16;
  using Shared = Pack<W, block_threads>;
  W* out;
  const W* partials;
  int64_t rows, width;

  FG_DEVICE void operator()() const {
    const int64_t first_column = int64_t{block_index()} * columns;
    const int across = thread_index() % columns;
    const int down = thread_index() / columns;
    W total = 0;
    for (int64_t first = down; first < rows && first_column + across < width; first += int64_t{loads} * warp_size) {
      const auto terms = make_pack<loads>([&](int64_t i) {
        const int64_t row = first + i * warp_size;
        return row < rows ? partials[row * width + first_column + across] : W(0);
      });
      FG_UNROLL
      for (int i = 0; i < loads; ++i) total += terms[i];
    }
    // Now each warp takes one column.
    auto& totals = shared_memory<Shared>();
    totals[across * warp_size + down] = total;
    sync_block();
    total = RowGroup{warp_size}.sum(totals[thread_index()]);
    if (lane_index() == 0 && first_column + warp_index() < width) out[first_column + warp_index()] = total;
  }
};

/// Calls `visit` with a value of x's type, the pack size, the packs held, and the thread group. A thread holds `Held`
/// packs if a warp then covers the row, or else 4, or else none.
template <int Held, class Visit>
void with_row_plan(const View& x, bool packed, Visit visit) {
  constexpr int most_held = 4;
  with_packs(x.dtype, packed, [&](auto type, auto n) {
    const int64_t packs = x.shape[1] / n;
    const auto group = [&](int held) { return RowGroup{threads_for(ceil_div<int64_t>(packs, held), warp_size)}; };
    if constexpr (decltype(n)::value > 1) {
      if (packs <= int64_t{Held} * warp_size) return visit(type, n, std::integral_constant<int, Held>(), group(Held));
      if (packs <= int64_t{most_held} * warp_size) {
        return visit(type, n, std::integral_constant<int, most_held>(), group(most_held));
      }
    }
    visit(type, n, std::integral_constant<int, 0>(), group(most_held));
  });
}

}  // namespace

void CudaBackend::norm(const NormArgs& args) {
  if (args.x.numel() == 0) return;
  const bool packed = in_packs({args.out, args.x, args.branch, args.sum, args.weight, args.bias});
  // Three packs, as in rows of 384 and 768, leave registers for one more block on each SM.
  with_row_plan<3>(args.x, packed, [&](auto type, auto n, auto held, RowGroup group) {
    using T = decltype(type);
    using W = Wide<T>;
    launch("norm", group.blocks_for(args.x.shape[0]),
           Norm<T, n, held>{{},
                            args.out.as<T>(),
                            args.sum.as<T>(),
                            args.statistics.as<W>(),
                            args.x.as<T>(),
                            args.branch.as<T>(),
                            args.weight.as<W>(),
                            args.bias.as<W>(),
                            args.x.shape[0],
                            args.x.shape[1],
                            static_cast<W>(args.eps),
                            args.rms,
                            args.dropout,
                            group});
  });
}

void CudaBackend::norm_backward(const NormBackwardArgs& args) {
  const int64_t rows = args.x.shape[0];
  const int64_t width = args.x.shape[1];
  if (width == 0) return;
  const bool packed = in_packs({args.dx, args.dbranch, args.dout, args.dsum, args.x, args.weight});
  with_row_plan<4>(args.x, packed, [&](auto type, auto n, auto held, RowGroup group) {
    using T = decltype(type);
    using W = Wide<T>;
    const int sums = (args.dweight ? 1 : 0) + (args.dbias ? 1 : 0);
    const int64_t blocks = sums == 0 ? group.blocks_for(rows) : blocks_up_to(group.blocks_for(rows), 2);
    const Shape partial_shape = {held > 0 ? blocks : blocks * group.per_block(), width};
    const Scratch dweights(Device::cuda, args.dweight ? partial_shape : Shape{0}, wide(args.x.dtype));
    const Scratch dbiases(Device::cuda, args.dbias ? partial_shape : Shape{0}, wide(args.x.dtype));
    const auto where_wanted = [](const View& wanted, const View& partials) {
      return wanted ? partials.as<W>() : nullptr;
    };
    launch("norm_backward", blocks,
           NormBackward<T, n, held>{{},
                                    args.dx.as<T>(),
                                    args.dbranch.as<T>(),
                                    {where_wanted(args.dweight, dweights.view), where_wanted(args.dbias, dbiases.view)},
                                    args.dout.as<T>(),
                                    args.dsum.as<T>(),
                                    args.x.as<T>(),
                                    args.weight.as<W>(),
                                    args.statistics.as<W>(),
                                    rows,
                                    width,
                                    args.rms,
                                    args.dropout,
                                    group},
           held > 0 ? sums * group.per_block() * width * sizeof(W) : 0);
    const auto add_up = [&](const View& total, const View& partials) {
      launch("norm_backward", ceil_div<int64_t>(width, AddPartials<W>::columns),
             AddPartials<W>{{}, total.as<W>(), partials.as<W>(), partial_shape[0], width},
             sizeof(typename AddPartials<W>::Shared));
    };
    if (args.dweight) add_up(args.dweight, dweights.view);
    if (args.dbias) add_up(args.dbias, dbiases.view);
  });
}

}  // namespace flashgrad::detail::cuda
