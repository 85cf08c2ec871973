// What the optimizers' implementations share.
#pragma once

#include "../ops/operand.h"

namespace flashgrad::detail {

/// The number that `compute` gives: as it is, or in a captured step, as a scalar tensor that each replay renews.
Operand live_number(const std::function<double()>& compute, Device device);

/// The float64 sum of the squares of the parameters' gradients, all of which are defined.
Tensor gradient_sum_of_squares(const char* op, const Tensors& parameters);

/// For a momentum or another rate of decay.
void check_fraction(const char* op, const char* option, double value);
void check_not_negative(const char* op, const char* option, double value);

}  // namespace flashgrad::detail
