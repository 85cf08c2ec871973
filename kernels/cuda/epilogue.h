// A product's bias and activation, in kernels of their own.
#pragma once

#include "../arguments.h"

namespace flashgrad::detail::cuda {

/// Moves the bias, if any, into `out`, and returns a product that adds to that. Adding it afterwards would round twice.
MatmulArgs fold_bias(MatmulArgs args);
/// Fills `activated`, if it is given.
void activate(const MatmulArgs& args);

}  // namespace flashgrad::detail::cuda
