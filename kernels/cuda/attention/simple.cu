// Starts the simple kernels.
#include "call.h"
#include "simple_backward.h"
#include "simple_forward.h"

namespace flashgrad::detail::cuda::flash {
namespace {

/// Adds up the slices of `dq_sum`, in order, and rounds the result into dq.
template <class T>
struct SumQueryGradient : KernelOf<256> {
  Problem p;
  int64_t count;

  FG_DEVICE void operator()() const {
    const int64_t at = int64_t{block_index()} * threads + thread_index();
    if (at >= count) return;
    const int size = p.dq.columns;
    const auto column = static_cast<int>(at % size);
    const auto row = static_cast<int>(at / size % p.queries);
    const auto head = static_cast<int>(at / size / p.queries);
    const auto* terms = static_cast<Wide<T>*>(p.dq_sum) + (int64_t{head} * p.padded_queries + row) * size + column;
    Wide<T> sum = 0;
    for (int slice = 0; slice < p.slices; ++slice) sum += terms[slice * p.slice_stride];
    *p.dq.from<T>(head / p.heads, head % p.heads, row, column).data = convert<T>(sum);
  }
};

template <class T>
struct Simple {
  using Forward = SimpleForward<T, Plain<Wide<T>>>;
  using Backward = SimpleBackward<T, Plain<Wide<T>>>;

  struct Fit {
    int tile;
    size_t shared_bytes;
  };

  /// The largest tile that the GPU's shared memory holds. A tile of 2 rows takes 33 KB at most, so one always fits.
  template <class Kernel>
  static Fit fit(const AttentionArgs& args, size_t other_bytes) {
    const auto size = static_cast<int>(args.q.shape[3]);
    const auto value_size = static_cast<int>(args.v.shape[3]);
    const auto limit = static_cast<size_t>(driver::properties().shared_bytes);
    for (int tile = warp_size;; tile /= 2) {
      const size_t bytes = Kernel::shared_elements(tile, size, value_size) * sizeof(Wide<T>) + other_bytes;
      if (bytes <= limit || tile == 2) return {tile, bytes};
    }
  }

  static Kernels kernels(const AttentionArgs& args) {
    if (args.variant == nullptr) return built_in<Forward, Backward>();
    const std::string type = type_name(args.q.dtype);
    return on_demand(args, {"simple", "SimpleForward<" + type + ", Variant>", "SimpleBackward<" + type + ", Variant>"});
  }

  static void forward(const AttentionArgs& args) {
    const Kernels entries = kernels(args);
    const Fit chosen = fit<Forward>(args, 0);
    const Call call(args, entries);
    start(entries.forward, {"attention_simple", call.query_blocks(chosen.tile), simple_threads, chosen.shared_bytes},
          Forward{{}, call.problem(), chosen.tile});
  }

  static void backward(const AttentionBackwardArgs& args) {
    const Kernels entries = kernels(args.forward);
    const size_t tables = has_captured_gradients(args.forward) ? simple_warps * sizeof(GradientTable<Wide<T>>) : 0;
    const Fit chosen = fit<Backward>(args.forward, tables);
    const BackwardCall call(args, entries, {chosen.tile, chosen.tile, static_cast<int>(args.dq.shape[3])});
    start(entries.backward, {"attention_simple_backward", call.key_blocks(), simple_threads, chosen.shared_bytes},
          Backward{{}, call.problem(), chosen.tile});
    using Sum = SumQueryGradient<T>;
    launch("attention_dq", ceil_div<int64_t>(args.dq.numel(), Sum::threads), Sum{{}, call.problem(), args.dq.numel()});
    call.finish_captured();
  }
};

}  // namespace

void simple_forward(const AttentionArgs& args) {
  with_floating_type(args.q.dtype, [&](auto type) { Simple<decltype(type)>::forward(args); });
}

void simple_backward(const AttentionBackwardArgs& args) {
  with_floating_type(args.dq.dtype, [&](auto type) { Simple<decltype(type)>::backward(args); });
}

}  // namespace flashgrad::detail::cuda::flash
