// How a warp holds 16 rows of a tensor-core operand or result. mma.sync and wgmma share these layouts.
#pragma once

#include "portable/scalar.h"

namespace flashgrad::detail::emulator {

inline float low_half(uint32_t pair) { return bit_cast<float>(pair << 16); }
inline float high_half(uint32_t pair) { return bit_cast<float>(pair & 0xFFFF0000U); }

inline int result_row(int lane, int element) { return lane / 4 + element / 2 % 2 * 8; }
inline int result_column(int lane, int element) { return element / 4 * 8 + lane % 4 * 2 + element % 2; }

/// Puts one lane's four registers into a left operand of 16 x 16.
inline void unpack_left(float (*rows)[16], int lane, const uint32_t* registers) {
  for (int r = 0; r < 4; ++r) {
    float* pair = &rows[result_row(lane, 2 * r)][result_column(lane, 2 * r)];
    pair[0] = low_half(registers[r]);
    pair[1] = high_half(registers[r]);
  }
}

}  // namespace flashgrad::detail::emulator
