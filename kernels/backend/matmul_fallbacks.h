// The parts of a product that a device's own kernel may lack, as passes of their own.
#pragma once

#include "backend.h"

namespace flashgrad::detail {

/// Moves the bias, if any, into `out`, and returns a product that adds to that. Adding it afterwards would round twice.
MatmulArgs fold_bias(Backend& kernels, MatmulArgs args);
/// Fills `activated`, or applies the slope at `slope_at`, if either is given.
void activate(Backend& kernels, const MatmulArgs& args);
/// The whole of a 16-bit product, by way of float32 copies.
void multiply_in_float32(Backend& kernels, Device device, const MatmulArgs& args);

}  // namespace flashgrad::detail
