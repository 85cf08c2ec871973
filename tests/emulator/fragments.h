// How a warp holds 16 rows of a tensor-core operand or result. mma.sync and wgmma share these layouts.
#pragma once

#include "portable/scalar.h"

namespace flashgrad::detail::emulator {

inline float value_in(DType dtype, uint32_t pair, int which) {
  return dtype == float16 ? unpack_pair<Float16>(pair, which) : unpack_pair<BFloat16>(pair, which);
}

inline int result_row(int lane, int element) { return lane / 4 + element / 2 % 2 * 8; }
inline int result_column(int lane, int element) { return element / 4 * 8 + lane % 4 * 2 + element % 2; }

/// Puts one lane's four registers into a left operand of 16 x 16.
inline void unpack_left(DType dtype, float (*rows)[16], int lane, const uint32_t* registers) {
  for (int r = 0; r < 4; ++r) {
    float* pair = &rows[result_row(lane, 2 * r)][result_column(lane, 2 * r)];
    pair[0] = value_in(dtype, registers[r], 0);
    pair[1] = value_in(dtype, registers[r], 1);
  }
}

}  // namespace flashgrad::detail::emulator
