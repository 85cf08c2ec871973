#include "results.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "../util/strings.h"

namespace flashgrad::gpt::detail {

Results::Results(const std::vector<Metric>& metrics) {
  if (metrics.empty()) return;
  steps = std::to_string(metrics.back().step);
  time = short_duration(metrics.back().elapsed_s);

  std::vector<double> speeds;
  speeds.reserve(metrics.size());
  double best = INFINITY;
  for (const Metric& metric : metrics) {
    speeds.push_back(metric.tokens_per_s);
    if (!metric.val_loss) continue;
    val_loss = fmt::format("{:.4f}", *metric.val_loss);
    if (*metric.val_loss < best) {
      best = *metric.val_loss;
      lowest_val_loss = best;
      best_val_loss = val_loss;
      best_step = std::to_string(metric.step);
    }
  }
  const auto median = speeds.begin() + std::ssize(speeds) / 2;
  std::nth_element(speeds.begin(), median, speeds.end());
  median_speed = *median;
  tokens_per_s = short_number(*median);

  const int64_t latest = std::clamp<int64_t>(std::ssize(metrics) / 10, 1, 20);
  double sum = 0;
  for (auto metric = metrics.end() - latest; metric != metrics.end(); ++metric) sum += metric->train_loss;
  train_loss = fmt::format("{:.4f}", sum / static_cast<double>(latest));
}

}  // namespace flashgrad::gpt::detail
