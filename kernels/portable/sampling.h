// How a class is drawn from logits. Weights are integers, so their sums do not depend on the order of adding, and every
// device draws the same class from them:
//
//   1. a class's weight is exp((logit - the highest logit) / temperature), in units of 2^-30;
//   2. top-k keeps the highest ranks, and top-p the fewest of those that hold `needed` of their weight;
//   3. the kept weights are laid end to end in the classes' order, and `target` falls into one.
#pragma once

#include "random.h"

namespace flashgrad::detail::sampling {

inline constexpr float unit_weight = 1 << 30;
/// The result for a row that has a NaN or plus infinity, or nothing but minus infinity.
inline constexpr int64_t no_class = -1;

struct Rule {
  bool is_greedy = false;
  float inverse_temperature = 1;  ///< positive and finite
  int64_t top_k = 0;              ///< below the number of classes; 0 keeps all
  double top_p = 1;

  FG_PORTABLE int64_t needed(int64_t total) const {
    const double share = top_p * static_cast<double>(total);
    const auto whole = static_cast<int64_t>(share);
    return static_cast<double>(whole) < share ? whole + 1 : whole;
  }
};

/// Higher for a higher logit, and among equal ones for the lower class, so no two are equal.
FG_PORTABLE uint64_t rank_of(float logit, int index) {
  const auto bits = bit_cast<uint32_t>(logit == 0 ? 0.0F : logit);
  return uint64_t{bits >> 31 != 0 ? ~bits : bits | 1U << 31} << 32 | ~static_cast<uint32_t>(index);
}
FG_PORTABLE int class_of(uint64_t rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

/// In [0, total).
FG_PORTABLE int64_t target(int64_t seed, int64_t total) {
  const double uniform = random_uniform<double>({static_cast<uint64_t>(seed), 0}, 0);
  const auto drawn = static_cast<int64_t>(uniform * static_cast<double>(total));
  return drawn < total ? drawn : total - 1;
}

}  // namespace flashgrad::detail::sampling
