#include <cmath>

#include "../backend/backend.h"
#include "../check.h"
#include "lanes.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

template <class T>
void score_rows(const CrossEntropyArgs& args, int64_t begin, int64_t end) {
  const int64_t width = args.logits.shape[1];
  const int64_t classes = args.classes;
  const auto smoothing = static_cast<T>(args.smoothing);
  Rows<T> all_logits(args.logits, width);
  Rows<T> gradients(args.gradient, width);
  std::vector<T> weights(classes);

  for (int64_t row = begin; row < end; ++row) {
    const int64_t target = args.targets.as<int64_t>()[row];
    T* gradient = args.gradient ? gradients.target(row) : nullptr;
    T& loss = args.losses.as<T>()[row];
    loss = 0;

    if (target != args.ignore_index) {
      check(target >= 0 && target < classes, "cross_entropy: index {} is out of range for size {}", target, classes);
      const T* logits = all_logits.read(row);
      T top = logits[0];
#pragma omp simd reduction(max : top)
      for (int64_t i = 0; i < classes; ++i) top = logits[i] > top ? logits[i] : top;
      T shifted_total = 0;
#pragma omp simd reduction(+ : shifted_total)
      for (int64_t i = 0; i < classes; ++i) shifted_total += weights[i] = logits[i] - top;
      apply_formula<T>(Formula::exp, classes, weights.data(), weights.data());
      const T total = sum_of<T>(classes, [&](auto at) { return at(weights.data()); });

      loss = std::log(total) - (1 - smoothing) * (logits[target] - top);
      if (smoothing > 0) loss -= smoothing * shifted_total / classes;
      if (gradient != nullptr) {
        const T scale = *args.scale.as<T>();
        const T per_weight = scale / total;
        const T spread = scale * smoothing / classes;
        for (int64_t i = 0; i < classes; ++i) gradient[i] = weights[i] * per_weight - spread;
        gradient[target] -= scale * (1 - smoothing);
      }
    }
    if (gradient == nullptr) continue;
    // This comes last, because the gradient may overwrite the logits.
    std::fill(gradient + (target != args.ignore_index ? classes : 0), gradient + width, 0);
    gradients.write(row, gradient);
  }
}

}  // namespace

void CpuBackend::cross_entropy(const CrossEntropyArgs& args) {
  with_compute_type(args.logits.dtype, [&]<class T>(T) {
    parallel_for(args.logits.shape[0], 4 * args.classes,
                 [&](int64_t begin, int64_t end) { score_rows<T>(args, begin, end); });
  });
}

}  // namespace flashgrad::detail::cpu
