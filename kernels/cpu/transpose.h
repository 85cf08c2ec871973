#pragma once

#include "lanes.h"

namespace flashgrad::detail::cpu {

/// to[column][row] = from[row][column]. Floats go through registers, a square at a time.
template <class T, class Stored>
void transpose(T* to, int64_t to_pitch, const Stored* from, int64_t from_pitch, int64_t rows, int64_t columns) {
#ifdef EIGEN_VECTORIZE
  if constexpr (same_type<T, float> && same_type<Wide<Stored>, float>) {
    constexpr int64_t side = Lanes<float>::count;
    const auto square = [&](int64_t row, auto height, int64_t column, auto width) {
      Eigen::internal::PacketBlock<Eigen::internal::packet_traits<float>::type, side> block;
#pragma GCC unroll 16
      for (int64_t i = 0; i < side; ++i) {
        block.packet[i] = (i < height ? load_floats(from + (row + i) * from_pitch + column, width) : Lanes<T>(0)).v;
      }
      Eigen::internal::ptranspose(block);
#pragma GCC unroll 16
      for (int64_t i = 0; i < side; ++i) {
        if (i < width) Lanes<T>(block.packet[i]).store(to + (column + i) * to_pitch + row, height);
      }
    };
    for_lanes<T>(rows, [&](int64_t row, auto height) {
      for_lanes<T>(columns, [&](int64_t column, auto width) { square(row, height, column, width); });
    });
    return;
  }
#endif
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      to[column * to_pitch + row] = convert<T>(from[row * from_pitch + column]);
    }
  }
}

}  // namespace flashgrad::detail::cpu
