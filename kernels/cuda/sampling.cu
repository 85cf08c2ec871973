// Drawing a class from each row of logits. portable/sampling.h has the rule. A block takes a row, which stays in the
// cache, and finds by bisection what the CPU finds by sorting.
#include "grid.h"

namespace flashgrad::detail::cuda {
namespace {

template <class T, int Threads>
struct SampleRow : KernelOf<Threads> {
  int64_t* out;
  const T* logits;
  const int64_t* seeds;
  int64_t stride;
  int classes;
  sampling::Rule rule;

  /// NaN counts as plus infinity.
  FG_DEVICE float logit(int i) const {
    const auto value = convert<float>(logits[block_index() * stride + i]);
    return value != value ? math::infinity<float>() : value;
  }

  /// The sum of `term(logit)` over the classes from `first` up to `end` whose rank is at least `lowest`.
  template <class Term>
  FG_DEVICE int64_t sum(int first, int end, uint64_t lowest, Term term) const {
    int64_t total = 0;
    FG_UNROLL_BY(4)
    for (int i = first + thread_index(); i < end; i += Threads) {
      const float value = logit(i);
      if (sampling::rank_of(value, i) >= lowest) total += term(value);
    }
    return ThreadGroup<Threads>{Threads}.sum(total);
  }

  /// A cut-off rank: the terms of the classes at or above it reach `needed`, and with one class less they would not.
  template <class Term>
  FG_DEVICE uint64_t cut(int64_t needed, Term term) const {
    uint64_t rank = 0;
    int64_t kept = -1;
    for (int bit = 63; bit >= 0 && kept != needed; --bit) {
      const uint64_t raised = rank | uint64_t{1} << bit;
      // The lower half of a rank is a class's complement, whose first bits are the same for all.
      const bool is_common = bit < 32 && (classes - 1) >> bit == 0;
      const int64_t found = is_common ? kept : sum(0, classes, raised, term);
      if (!is_common && found < needed) continue;
      rank = raised;
      kept = found;
    }
    return rank;
  }

  FG_DEVICE int64_t choose() const {
    uint64_t best = 0;
    const auto higher = [](uint64_t a, uint64_t b) { return a > b ? a : b; };
    FG_UNROLL_BY(8)
    for (int i = thread_index(); i < classes; i += Threads) best = higher(best, sampling::rank_of(logit(i), i));
    const int likeliest = sampling::class_of(ThreadGroup<Threads>{Threads}.combine(best, higher));
    const float highest = logit(likeliest);
    if (highest == math::infinity<float>() || highest == -math::infinity<float>()) return sampling::no_class;
    if (rule.is_greedy) return likeliest;

    const auto weight = [&](float value) {
      const float units = math::exp((value - highest) * rule.inverse_temperature) * sampling::unit_weight;
      return static_cast<int>(math::floor(units + 0.5F));
    };
    uint64_t lowest = rule.top_k > 0 ? cut(rule.top_k, [](float /*value*/) { return 1; }) : 0;
    if (rule.top_p < 1) lowest = higher(lowest, cut(rule.needed(sum(0, classes, lowest, weight)), weight));

    int64_t target = sampling::target(seeds[block_index()], sum(0, classes, lowest, weight));
    int first = 0;
    for (int end = classes; end - first > 1;) {
      const int middle = first + (end - first) / 2;
      const int64_t before = sum(first, middle, lowest, weight);
      if (target < before) {
        end = middle;
      } else {
        first = middle;
        target -= before;
      }
    }
    return first;
  }

  FG_DEVICE void operator()() const {
    const int64_t chosen = choose();
    if (thread_index() == 0) out[block_index()] = chosen;
  }
};

template <class T, int Threads>
void sample_rows(const SampleArgs& args) {
  const View& logits = args.logits;
  const SampleRow<T, Threads> kernel{{},
                                     args.out.as<int64_t>(),
                                     logits.as<T>(),
                                     args.seeds.as<int64_t>(),
                                     logits.strides[0],
                                     static_cast<int>(logits.shape[1]),
                                     args.rule};
  launch("sample", logits.shape[0], kernel, ThreadGroup<Threads>::shared_bytes);
}

}  // namespace

void CudaBackend::sample(const SampleArgs& args) {
  with_floating_type(args.logits.dtype, [&](auto type) {
    using T = decltype(type);
    args.logits.shape[1] <= 512 ? sample_rows<T, warp_size>(args) : sample_rows<T, 1024>(args);
  });
}

}  // namespace flashgrad::detail::cuda
