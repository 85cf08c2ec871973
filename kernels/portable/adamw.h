// AdamW's update of one element, for both back ends.
#pragma once

#include "math.h"

namespace flashgrad::detail {

/// One step's coefficients, worked out on the host.
struct AdamWStep {
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double shrink = 1;           ///< 1 - lr * weight decay
  double step_size = 0;        ///< lr / (1 - beta1^step)
  double root_correction = 1;  ///< 1 / sqrt(1 - beta2^step)
};

template <class T>
struct AdamWRule {
  T beta1, beta2, mean_rate, square_rate, eps, shrink, step_size, root_correction;

  FG_PORTABLE explicit AdamWRule(const AdamWStep& s)
      : beta1(T(s.beta1)),
        beta2(T(s.beta2)),
        mean_rate(T(1 - s.beta1)),
        square_rate(T(1 - s.beta2)),
        eps(T(s.eps)),
        shrink(T(s.shrink)),
        step_size(T(s.step_size)),
        root_correction(T(s.root_correction)) {}

  FG_PORTABLE void update(T& value, T& mean, T& square, T grad) const {
    using math::sqrt;
    // Not written as a lerp, which would lose a gradient that is far smaller than the moment. A bare square of the
    // gradient might overflow.
    mean = beta1 * mean + mean_rate * grad;
    square = beta2 * square + square_rate * grad * grad;
    value = value * shrink - step_size * mean / (sqrt(square) * root_correction + eps);
  }
};

/// The factor that brings gradients with this sum of squares down to `max_norm`.
FG_PORTABLE double clip_factor(double sum_of_squares, double max_norm) {
  const double factor = max_norm / (math::sqrt(sum_of_squares) + 1e-6);
  return factor > 1 ? 1 : factor;
}

}  // namespace flashgrad::detail
