#pragma once

#include "../arguments.h"

namespace flashgrad::detail::cuda {

/// Applies a product's `bias` and `activated`, where given, in kernels of their own.
void apply_epilogue(const MatmulArgs& args);

}  // namespace flashgrad::detail::cuda
