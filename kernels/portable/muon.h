// Muon's elementwise passes, for one element. backend/arguments.h says what they are.
#pragma once

#include "formulas.h"

namespace flashgrad::detail {

struct MuonStep {
  double lr = 0;
  double shrink = 1;
};

/// Moves the momentum, and returns the direction that the iteration starts from.
template <class T>
FG_PORTABLE T muon_direction(T& momentum, T grad, T share, T look_ahead) {
  momentum = math::formula_lerp{}(momentum, grad, share);
  return math::formula_lerp{}(grad, momentum, look_ahead);
}

}  // namespace flashgrad::detail
