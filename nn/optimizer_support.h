// What the optimizers' implementations share.
#pragma once

#include "../kernels/backend/view.h"
#include "../ops/operand.h"

namespace flashgrad::detail {

/// The number that `compute` gives, as a float64 scalar. In a captured step, each replay renews it.
Tensor live_scalar(const std::function<double()>& compute, Device device);

/// The parameters that have a gradient, without duplicates.
Tensors with_gradients(Tensors parameters);

/// Multiplies the gradients, all of which are defined, by a scalar on their device.
void rescale_gradients(const Tensors& parameters, const Tensor& factor);

/// The float64 sum of the squares of the parameters' gradients, all of which are defined.
Tensor gradient_sum_of_squares(const char* op, const Tensors& parameters);

/// The parameter's 16-bit copy, if it has one, for an update to write. With `skip`, it is refreshed first, so that it
/// is up to date even if the update is skipped.
View low_precision_of(const Tensor& parameter, const Tensor& skip);

/// Checks that a momentum or a beta is in [0, 1).
void check_fraction(const char* op, const char* option, double value);
void check_not_negative(const char* op, const char* option, double value);

}  // namespace flashgrad::detail
