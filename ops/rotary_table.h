// What `rotary` shares with `cached_attention`.
#pragma once

#include "normalization.h"

namespace flashgrad::detail {

void check_rotary(const Tensor& x, const RotaryOptions& options);
/// The cosines and sines [at least `positions`, 2, size / 2] for the heads of x.
Tensor rotary_table(const Tensor& x, int64_t positions, const RotaryOptions& options);

}  // namespace flashgrad::detail
