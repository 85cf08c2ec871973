#include "tile.h"

namespace flashgrad::detail::cpu {
namespace {

/// A block of c, Rows by Vectors registers, stays in registers for the whole depth.
template <int Rows, int Vectors, class T>
void multiply_block(const Product<T>& p, int64_t row, int64_t column) {
  using L = Lanes<T>;
  T* c = p.c + row * p.width + column;
  const T* a = p.a + row * p.a_row_stride;
  const T* b = p.b + column;

  L sums[Rows][Vectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) {
    sums[i / Vectors][i % Vectors] = p.accumulate ? L::load(c + i / Vectors * p.width + i % Vectors * L::count) : L(0);
  }
  for (int64_t step = 0; step < p.depth; ++step, a += p.a_depth_stride, b += p.width) {
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const L left = L::broadcast(a[i * p.a_row_stride]);
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[i][j] = sums[i][j] + left * L::load(b + j * L::count);
    }
  }
  const int64_t width = p.width;
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) {
    sums[i / Vectors][i % Vectors].store(c + i / Vectors * width + i % Vectors * L::count);
  }
}

/// Does as many strips of `Vectors` registers as fit from `column` on, and returns where it stopped.
template <int Vectors, class T>
int64_t multiply_strips(const Product<T>& p, int64_t column) {
  constexpr int64_t strip = int64_t{Vectors} * Lanes<T>::count;
  for (; column + strip <= p.width; column += strip) {
    int64_t row = 0;
    for (; row + 6 <= p.rows && p.rows - row != 8; row += 6) multiply_block<6, Vectors>(p, row, column);
    for (; row + 4 <= p.rows; row += 4) multiply_block<4, Vectors>(p, row, column);
    for (; row < p.rows; ++row) multiply_block<1, Vectors>(p, row, column);
  }
  return column;
}

}  // namespace

template <class T>
void Product<T>::run() const {
  int64_t column = 0;
  // A block of 6 x 4 needs the 32 registers of AVX-512; 6 x 2 fits in 16.
  if constexpr (math::register_bytes == 64) column = multiply_strips<4>(*this, column);
  column = multiply_strips<2>(*this, column);
  multiply_strips<1>(*this, column);
}

template struct Product<float>;
template struct Product<double>;

}  // namespace flashgrad::detail::cpu
