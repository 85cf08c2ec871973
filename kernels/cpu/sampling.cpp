// Drawing a class from each row of logits. portable/sampling.h has the rule.
#include <numeric>

#include "../backend/backend.h"
#include "lane_math.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

/// NaN counts as plus infinity.
float highest_of(const float* logits, int64_t classes) {
  using L = Lanes<float>;
  const float infinity = math::infinity<float>();
  L top(-infinity);
  for_lanes<float>(classes, [&](int64_t at, auto n) {
    const L logit = L::load(logits + at, n, -infinity);
    top = select(logit != logit, L(infinity), select(logit > top, logit, top));
  });
  return top.max();
}

/// The classes that top-k and top-p keep, in their order.
std::vector<int> kept_classes(const sampling::Rule& rule, const float* logits, const std::vector<int32_t>& weights,
                              int64_t total) {
  // All the classes with less weight than this together hold less than top-p leaves out, so they need no sorting.
  const int64_t lightest =
      rule.top_k > 0 ? 1 : std::max<int64_t>((total - rule.needed(total)) / std::ssize(weights), 1);
  std::vector<uint64_t> ranks;
  for (int i = 0; i < std::ssize(weights); ++i) {
    if (weights[i] >= lightest) ranks.push_back(sampling::rank_of(logits[i], i));
  }
  const auto end = ranks.begin() + std::min(rule.top_k > 0 ? rule.top_k : INT64_MAX, std::ssize(ranks));
  std::partial_sort(ranks.begin(), end, ranks.end(), std::greater());
  std::vector<int> kept(end - ranks.begin());
  std::transform(ranks.begin(), end, kept.begin(), [](uint64_t rank) { return sampling::class_of(rank); });

  if (rule.top_k > 0) {
    total = std::accumulate(kept.begin(), kept.end(), int64_t{0}, [&](int64_t sum, int i) { return sum + weights[i]; });
  }
  size_t count = 0;
  for (int64_t missing = rule.needed(total); missing > 0; ++count) missing -= weights[kept[count]];
  kept.resize(count);
  std::ranges::sort(kept);
  return kept;
}

/// The place in `weights` that the seed's target falls into.
int64_t draw_place(const std::vector<int32_t>& weights, int64_t seed) {
  int64_t target = sampling::target(seed, std::accumulate(weights.begin(), weights.end(), int64_t{0}));
  int64_t place = 0;
  while ((target -= weights[place]) >= 0) ++place;
  return place;
}

int64_t sample_row(const sampling::Rule& rule, const float* logits, int64_t classes, int64_t seed) {
  using L = Lanes<float>;
  const float highest = highest_of(logits, classes);
  if (std::isinf(highest)) return sampling::no_class;
  if (rule.is_greedy) return std::find(logits, logits + classes, highest) - logits;

  std::vector<int32_t> weights(classes);
  for_lanes<float>(classes, [&](int64_t at, auto n) {
    const L exponent = (L::load(logits + at, n, highest) - L(highest)) * L(rule.inverse_temperature);
    const L weight = math::exp(exponent) * L(sampling::unit_weight) + L(0.5);
    const auto whole = __builtin_convertvector(weight.v, L::Mask);
    std::memcpy(&weights[at], &whole, n * sizeof(int32_t));
  });
  if (rule.top_k == 0 && rule.top_p == 1) return draw_place(weights, seed);

  const std::vector<int> kept =
      kept_classes(rule, logits, weights, std::accumulate(weights.begin(), weights.end(), int64_t{0}));
  std::vector<int32_t> kept_weights(kept.size());
  std::ranges::transform(kept, kept_weights.begin(), [&](int i) { return weights[i]; });
  return kept[draw_place(kept_weights, seed)];
}

}  // namespace

void CpuBackend::sample(const SampleArgs& args) {
  const int64_t classes = args.logits.shape[1];
  parallel_for(args.logits.shape[0], classes, [&](int64_t begin, int64_t end) {
    const Buffer scratch(Device::cpu, classes * sizeof(float));
    for (int64_t row = begin; row < end; ++row) {
      const float* logits = read_row(args.logits, row * args.logits.strides[0], 1, classes, scratch.data<float>());
      args.out.as<int64_t>()[row] = sample_row(args.rule, logits, classes, args.seeds.as<int64_t>()[row]);
    }
  });
}

}  // namespace flashgrad::detail::cpu
