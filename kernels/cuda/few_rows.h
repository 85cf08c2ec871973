#pragma once

#include "../backend/arguments.h"

namespace flashgrad::detail::cuda {

/// Runs a linear layer's matmul if it has at most `few_rows` rows, all in aligned packs. Otherwise returns false.
bool multiply_few_rows(const MatmulArgs& args);

}  // namespace flashgrad::detail::cuda
