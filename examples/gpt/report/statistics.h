// Whether a difference between means stands out from their noise.
#pragma once

#include <vector>

namespace flashgrad::gpt::detail {

struct Interval {
  double low = 0;
  double high = 0;
};

double mean_of(const std::vector<double>& values);
/// The sample's, of at least two values.
double deviation_of(const std::vector<double>& values);

/// The t that Student's distribution exceeds in size 5% of the time, for at least 1 degree of freedom.
double critical_t(double degrees);

// 95% intervals for the mean of `values` less that of `baseline`. Each needs at least two of both.
/// Student's, for values that correspond one to one.
Interval paired_interval(const std::vector<double>& values, const std::vector<double>& baseline);
/// Welch's, which lets the spreads differ.
Interval unpaired_interval(const std::vector<double>& values, const std::vector<double>& baseline);

}  // namespace flashgrad::gpt::detail
