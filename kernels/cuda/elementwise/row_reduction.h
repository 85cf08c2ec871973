#pragma once

#include "../../backend/arguments.h"

namespace flashgrad::detail::cuda {

/// For arguments that are along short rows. It combines in the order that a generated kernel does.
void reduce_short_rows(const ReduceArgs& args);

}  // namespace flashgrad::detail::cuda
