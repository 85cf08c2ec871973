// Separate passes for what a device's matmul kernel may lack: the bias, the activation and 16-bit inputs.
#pragma once

#include "backend.h"

namespace flashgrad::detail {

/// Moves the bias, if any, into `out`, and returns a matmul that adds to that. Adding it afterwards would round twice.
MatmulArgs fold_bias(Backend& kernels, MatmulArgs args);
/// Fills `activated`, or applies the slope at `slope_at`, if either is given.
void activate(Backend& kernels, const MatmulArgs& args);
/// Runs a 16-bit matmul on float32 copies of its operands.
void multiply_in_float32(Backend& kernels, Device device, const MatmulArgs& args);

}  // namespace flashgrad::detail
