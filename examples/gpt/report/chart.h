// Line charts of a run's metrics, as inline SVG.
#pragma once

#include "../store/metrics.h"

namespace flashgrad::gpt::detail {

struct Point {
  double x;
  double y;
};

struct Curve {
  std::string label;  ///< for the legend, if there is one
  std::vector<Point> points;
  bool dots = false;
  std::optional<size_t> style;  ///< which colour; by default, the curve's own index
};

enum class Along : unsigned char { steps, seconds };

/// A value of every step. On a long run, each point is the mean of several steps, so that the page stays small.
Curve step_curve(std::string label, const std::vector<Metric>& metrics, double Metric::*value);
Curve validation_curve(std::string label, const std::vector<Metric>& metrics, Along along = Along::steps);

enum class Range : unsigned char {
  from_zero,
  /// Leaves out the first steps, where a loss is so high that it would flatten the rest.
  settled,
};

/// As CSS.
std::string colour(size_t style);
std::string chart(const std::string& title, const std::vector<Curve>& curves, Range range, Along along = Along::steps);

}  // namespace flashgrad::gpt::detail
