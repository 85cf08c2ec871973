// A product's bias and activation, where cuBLASLt does not apply them.
#pragma once

#include "../arguments.h"

namespace flashgrad::detail::cuda {

/// Moves the bias, if any, into `out`, and returns a product that adds to that. Adding it afterwards would round twice.
MatmulArgs fold_bias(MatmulArgs args);
/// Fills `activated`, or applies the slope at `slope_at`, if either is given.
void activate(const MatmulArgs& args);
/// The product too, in the same kernel. Returns false, and does nothing, where no such kernel would pay.
bool multiply_and_activate(const MatmulArgs& args);

}  // namespace flashgrad::detail::cuda
