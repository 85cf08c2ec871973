// Cross-entropy and its gradient in two passes over each row, of which the second finds the row in the cache.
#include "cross_entropy.h"

#include "grid.h"
#include "index_error.h"

namespace flashgrad::detail::cuda {
namespace {

constexpr int loss_threads = 512;

template <class T, int N>
struct CrossEntropy : KernelOf<loss_threads, sizeof(T) == 2 ? 2 : 1> {
  using W = Wide<T>;
  static constexpr int packs_in_flight = 4;

  W* losses;
  T* gradient;
  const T* logits;
  const int64_t* targets;
  const W* scale;
  int64_t rows, width, classes, ignore_index;
  W smoothing;
  IndexGuard guard;
  ThreadGroup<loss_threads> group;
  const int* only_if;

  FG_DEVICE void operator()() const {
    if (only_if != nullptr && *only_if == 0) return;
    const int64_t step = int64_t{block_count()} * group.per_block();
    for (int64_t first = int64_t{block_index()} * group.per_block(); first < rows; first += step) {
      one_row(first + group.in_block());
    }
  }

  /// Calls `visit` with the first column and the values of this thread's packs, up to column `end`.
  template <class Visit>
  FG_DEVICE void each_pack(const T* row, int64_t end, Visit visit) const {
    const int stride = group.size * N;
    for (int64_t first = group.thread_rank() * N; first < end; first += packs_in_flight * stride) {
      Stored<T, N> fetched[packs_in_flight] = {};
      FG_UNROLL
      for (int p = 0; p < packs_in_flight; ++p) {
        if (first + p * stride < end) fetched[p] = fetch<N>(row + first + p * stride);
      }
      FG_UNROLL
      for (int p = 0; p < packs_in_flight; ++p) {
        if (first + p * stride < end) visit(first + p * stride, fetched[p].values());
      }
    }
  }

  FG_DEVICE Pack<W, N> with_padding(W padding, int64_t column, const Pack<W, N>& x) const {
    if (column + N <= classes) return x;
    return make_pack<N>([&](int i) { return column + i < classes ? x[i] : padding; });
  }

  FG_DEVICE void one_row(int64_t row) const {
    const bool exists = row < rows;
    const bool counts = exists && targets[row] != ignore_index;
    const int64_t target = counts ? guard(targets[row], classes) : 0;
    const T* x = logits + row * width;
    // Read before the gradient, which may be in the same memory, is written.
    const W chosen = counts && classes > 0 ? convert<W>(x[target]) : W(0);

    // The running maximum starts finite, so that a logit of minus infinity gives 0 rather than NaN.
    W most = sizeof(W) == 4 ? W(-3.4028234663852886e38) : static_cast<W>(-1.7976931348623157e308);
    W exponentials = 0;
    W total = 0;
    const auto larger = [](W a, W b) { return a > b ? a : b; };
    each_pack(x, counts ? classes : 0, [&](int64_t column, const Pack<W, N>& read) {
      const auto values = with_padding(-math::infinity<W>(), column, read);
      const W before = most;
      FG_UNROLL
      for (int i = 0; i < N; ++i) most = larger(values[i], most);
      exponentials *= fast_exp(before - most);
      FG_UNROLL
      for (int i = 0; i < N; ++i) exponentials += fast_exp(values[i] - most);
      if (smoothing == 0) return;
      const auto terms = with_padding(W(0), column, read);
      FG_UNROLL
      for (int i = 0; i < N; ++i) total += terms[i];
    });
    const W row_most = group.combine(most, larger);
    exponentials = group.sum(exponentials * fast_exp(most - row_most));
    const W spread = smoothing / static_cast<W>(classes);
    W loss = math::log(exponentials) + (1 - smoothing) * (row_most - chosen);
    if (smoothing != 0) loss += smoothing * row_most - spread * group.sum(total);
    if (exists && group.thread_rank() == 0) losses[row] = counts ? loss : W(0);
    sync_warp();  // every lane has read `chosen`
    if (gradient == nullptr || !exists) return;

    const W factor = *scale;
    const W per_exponential = factor / exponentials;
    each_pack(x, width, [&](int64_t column, const Pack<W, N>& values) {
      const int hit = column <= target && target < column + N ? static_cast<int>(target - column) : -1;
      const auto slopes = make_pack<N>([&](int i) {
        return fast_exp(values[i] - row_most) * per_exponential - factor * (i == hit ? spread + 1 - smoothing : spread);
      });
      store(gradient + row * width + column, counts ? with_padding(W(0), column, slopes) : Pack<W, N>{});
    });
  }
};

}  // namespace

void CudaBackend::cross_entropy(const CrossEntropyArgs& args) { cross_entropy_if(nullptr, args); }

void cross_entropy_if(const int* flag, const CrossEntropyArgs& args) {
  const int64_t rows = args.logits.shape[0];
  const int64_t width = args.logits.shape[1];
  with_packs(args.logits.dtype, in_packs({args.logits, args.gradient}), [&](auto type, auto n) {
    using T = decltype(type);
    using W = Wide<T>;
    using Kernel = CrossEntropy<T, n>;
    const int64_t wanted = ceil_div<int64_t>(width / n, Kernel::packs_in_flight);
    const ThreadGroup<loss_threads> group{wanted > 4 * warp_size ? loss_threads : threads_for(wanted, warp_size)};
    // With more rows in flight than this, rows of 50,000 logits would be evicted from the L2 cache before the second
    // pass.
    launch("cross_entropy", blocks_up_to(group.blocks_for(rows), 2),
           Kernel{{},
                  args.losses.as<W>(),
                  args.gradient.as<T>(),
                  args.logits.as<T>(),
                  args.targets.as<int64_t>(),
                  args.scale.as<W>(),
                  rows,
                  width,
                  args.classes,
                  args.ignore_index,
                  static_cast<W>(args.smoothing),
                  index_guard("cross_entropy"),
                  group,
                  flag},
           group.shared_bytes);
  });
}

}  // namespace flashgrad::detail::cuda
