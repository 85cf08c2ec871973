#include "statistics.h"

#include <cmath>
#include <numbers>
#include <numeric>

namespace flashgrad::gpt::detail {
namespace {

double count_of(const std::vector<double>& values) { return static_cast<double>(values.size()); }

double variance_of_mean(const std::vector<double>& values) {
  return std::pow(deviation_of(values), 2) / count_of(values);
}

Interval around(double centre, double variance, double degrees) {
  const double margin = variance > 0 ? critical_t(degrees) * std::sqrt(variance) : 0;
  return {centre - margin, centre + margin};
}

}  // namespace

double mean_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / count_of(values);
}

double deviation_of(const std::vector<double>& values) {
  const double mean = mean_of(values);
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return std::sqrt(squares / (count_of(values) - 1));
}

double critical_t(double degrees) {
  // With t = sqrt(degrees) tan(angle), the density of the angle's size is `peak` cos(angle)^(degrees - 1). Simpson's
  // rule integrates that, and since it only falls, Newton's method climbs from 0 to the root without passing it.
  const double peak =
      2 * std::numbers::inv_sqrtpi * std::exp(std::lgamma((degrees + 1) / 2) - std::lgamma(degrees / 2));
  const auto density = [&](double angle) { return peak * std::pow(std::cos(angle), degrees - 1); };
  constexpr int strips = 1000;
  double angle = 0;
  for (int iteration = 0; iteration < 12; ++iteration) {
    double sum = density(0) + density(angle);
    for (int i = 1; i < strips; ++i) sum += (i % 2 == 1 ? 4 : 2) * density(angle * i / strips);
    angle += (0.95 - sum * angle / (3 * strips)) / density(angle);
  }
  return std::sqrt(degrees) * std::tan(angle);
}

Interval paired_interval(const std::vector<double>& values, const std::vector<double>& baseline) {
  std::vector<double> differences = values;
  for (size_t i = 0; i < values.size(); ++i) differences[i] -= baseline[i];
  return around(mean_of(differences), variance_of_mean(differences), count_of(values) - 1);
}

Interval unpaired_interval(const std::vector<double>& values, const std::vector<double>& baseline) {
  const double ours = variance_of_mean(values);
  const double theirs = variance_of_mean(baseline);
  const double degrees =
      std::pow(ours + theirs, 2) / (ours * ours / (count_of(values) - 1) + theirs * theirs / (count_of(baseline) - 1));
  return around(mean_of(values) - mean_of(baseline), ours + theirs, degrees);
}

}  // namespace flashgrad::gpt::detail
