#pragma once

#include "../../backend/arguments.h"

namespace flashgrad::detail::cuda {

/// A matmul and its activation in one kernel. Returns false, and does nothing, where no such kernel would pay.
bool multiply_and_activate(const MatmulArgs& args);

}  // namespace flashgrad::detail::cuda
