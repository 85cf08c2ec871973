#include "differences.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace flashgrad::detail {
namespace {

constexpr double rounding = 8 * std::numeric_limits<double>::epsilon();
/// The ratio of each step size to the one before. A power of two would repeat the same rounding errors.
constexpr double step_ratio = 7;

/// How the outputs change for one step size, in each direction.
struct Difference {
  Difference(const Line& line, double step) : step(step), above(line.change(step)), below(line.change(-step)) {}

  double slope(size_t i) const { return (above[i] - below[i]) / (2 * step); }
  /// The slope on the right minus the slope on the left.
  double bend(size_t i) const { return (above[i] + below[i]) / step; }

  double step;
  Values above, below;
};

/// Differences at growing step sizes, from near the input's rounding error to a tenth of its scale.
std::vector<Difference> at_growing_steps(const Line& line) {
  std::vector<Difference> differences;
  double step = 1e-14 * (line.position > 0 ? std::max(line.position, 1e-280) : line.scale);
  for (; differences.size() < 40 && step < 0.7 * std::max(line.scale, 1.0); step *= step_ratio) {
    try {
      differences.emplace_back(line, step);
    } catch (const Error&) {
      break;  // the step has left the function's domain
    }
  }
  return differences;
}

/// How far rounding may move output i. Cancellation inside the function shows as jitter at the smallest steps, or as a
/// staircase that is too fine to be part of the function.
double noise_of(const std::vector<Difference>& differences, const Line& line, size_t i) {
  double jitter = 0;
  double stair = INFINITY;
  double range = 0;
  for (size_t k = 0; k < differences.size(); ++k) {
    const Difference& current = differences[k];
    if (!std::isfinite(current.bend(i))) break;
    if (k < 4) jitter = std::max(jitter, std::abs(current.bend(i)) * current.step);
    for (const double change : {std::abs(current.above[i]), std::abs(current.below[i])}) {
      if (change > 0) stair = std::min(stair, change);
      range = std::max(range, change);
    }
  }
  const bool is_fine = stair <= 1e-4 * range || stair <= 8 * rounding * std::max(1.0, line.position);
  return rounding * line.sizes[i] + 4 * jitter + (is_fine ? 2 * stair : 0) + std::numeric_limits<double>::min();
}

struct Estimate {
  double slope = 0;
  double radius = INFINITY;
};

/// Small steps suffer from rounding and large ones from curvature, so this takes the estimate with the smallest error
/// bound. It stops at a step that contradicts the smaller ones, since that has jumped over a kink or a discontinuity.
Estimate estimate(const std::vector<Difference>& differences, const Line& line, size_t i) {
  const double noise = noise_of(differences, line, i);
  Estimate best;
  for (size_t k = 0; k + 1 < differences.size(); ++k) {
    const Difference &current = differences[k], &next = differences[k + 1];
    const double slope = current.slope(i);
    // With curvature, `bend` grows in proportion to the step. At a kink, it is the same for every step.
    const double kink = std::abs(step_ratio * current.bend(i) - next.bend(i)) / (step_ratio - 1);
    const double radius = kink / 2 + std::abs(slope - next.slope(i)) +
                          (noise + rounding * line.position * std::abs(slope)) / current.step;
    if (!std::isfinite(radius) || std::abs(slope - best.slope) > radius + best.radius) break;
    if (radius < best.radius) best = {slope, radius};
  }
  return best;
}

Verdict verdict_on(double claimed, const Estimate& found, double residue, const GradcheckOptions& options) {
  const double gap = std::abs(claimed - found.slope);
  const double allowed = options.atol + options.rtol * std::abs(found.slope);
  const bool may_be_flat = std::abs(found.slope) <= found.radius;
  const bool fits = gap <= allowed + found.radius || (may_be_flat && std::abs(claimed) <= residue);
  const bool is_sharp = found.radius <= 0.01 * std::abs(found.slope) || found.radius <= residue;
  return {!fits ? Verdict::differs : is_sharp ? Verdict::agrees : Verdict::undecided, found.slope};
}

}  // namespace

std::vector<Verdict> judge(const Line& line, const Values& claimed, const Values& residues,
                           const GradcheckOptions& options) {
  // One step settles nearly everything.
  std::vector<Verdict> verdicts(claimed.size(), {Verdict::undecided, 0});
  try {
    const Difference first(line, options.eps * line.scale);
    for (size_t i = 0; i < claimed.size(); ++i) {
      const double slope = first.slope(i);
      const double gap = std::abs(claimed[i] - slope);
      const double noise = rounding * line.sizes[i] / first.step;
      const bool is_close = gap <= options.atol + options.rtol * std::abs(slope) || gap <= std::min(noise, residues[i]);
      // An output that did not change may be so large that the change was rounded away.
      if (is_close && std::isfinite(slope) && (slope != 0 || noise <= residues[i]))
        verdicts[i] = {Verdict::agrees, slope};
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): smaller steps may stay in the function's domain
  }

  std::vector<Difference> differences;
  for (size_t i = 0; i < claimed.size(); ++i) {
    if (verdicts[i].kind == Verdict::agrees) continue;
    if (differences.empty()) differences = at_growing_steps(line);
    verdicts[i] = verdict_on(claimed[i], estimate(differences, line, i), residues[i], options);
  }
  return verdicts;
}

}  // namespace flashgrad::detail
