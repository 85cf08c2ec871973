#include "tile.h"

namespace flashgrad::detail::cpu {
namespace {

/// With `Pairs`, each lane holds two bfloat16 that are neighbours along the depth.
template <bool Pairs, class L>
FG_PORTABLE L multiply_add(L a, L b, L sum) {
#ifdef __AVX512BF16__
  if constexpr (Pairs) return _mm512_dpbf16_ps(sum.v, reinterpret_cast<__m512bh>(a.v), reinterpret_cast<__m512bh>(b.v));
#endif
  return sum + a * b;
}

/// A block of c, Rows by Vectors registers, stays in registers for the whole depth.
template <int Rows, int Vectors, bool Pairs, class T>
void multiply_block(const TileMatmul<T>& p, int64_t row, int64_t column) {
  using L = Lanes<T>;
  T* c = p.c + row * p.width + column;
  const T* a = p.a + row * p.a_row_stride;
  const T* b = p.b + column;

  // c is added last: terms that are added to a large sum one by one may all be rounded away.
  L sums[Rows][Vectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = L(0);
  for (int64_t step = 0; step < p.depth; ++step, a += p.a_depth_stride, b += p.width) {
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const L left = L::broadcast(a[i * p.a_row_stride]);
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[i][j] = multiply_add<Pairs>(left, L::load(b + j * L::count), sums[i][j]);
    }
  }
  const int64_t width = p.width;
  const bool accumulate = p.accumulate;
  const L factor = L::broadcast(p.factor);
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) {
    T* to = c + i / Vectors * width + i % Vectors * L::count;
    const L sum = sums[i / Vectors][i % Vectors] * factor;
    (accumulate ? sum + L::load(to) : sum).store(to);
  }
}

/// Does as many strips of `Vectors` registers as fit from `column` on, and returns where it stopped.
template <int Vectors, bool Pairs, class T>
int64_t multiply_strips(const TileMatmul<T>& p, int64_t column) {
  constexpr int64_t strip = int64_t{Vectors} * Lanes<T>::count;
  for (; column + strip <= p.width; column += strip) {
    int64_t row = 0;
    for (; row + 6 <= p.rows && p.rows - row != 8; row += 6) multiply_block<6, Vectors, Pairs>(p, row, column);
    for (; row + 4 <= p.rows; row += 4) multiply_block<4, Vectors, Pairs>(p, row, column);
    for (; row < p.rows; ++row) multiply_block<1, Vectors, Pairs>(p, row, column);
  }
  return column;
}

template <bool Pairs, class T>
void multiply_tiles(const TileMatmul<T>& p) {
  int64_t column = 0;
  // A block of 6 x 4 needs the 32 registers of AVX-512; 6 x 2 fits in 16.
  if constexpr (math::register_bytes == 64) column = multiply_strips<4, Pairs>(p, column);
  column = multiply_strips<2, Pairs>(p, column);
  multiply_strips<1, Pairs>(p, column);
}

#ifdef __AVX512BF16__
/// Rounds rows 2i and 2i + 1, of whole registers, into row i of pairs.
void pair_rows(float* to, int64_t width, const float* from, int64_t pitch, int64_t rows) {
  const __m512i order =
      _mm512_add_epi32(_mm512_set1_epi32(16 << 16),
                       _mm512_mullo_epi32(_mm512_set1_epi32(0x10001),
                                          _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)));
  for (int64_t row = 0; row < rows; row += 2, from += 2 * pitch, to += width) {
    for (int64_t at = 0; at < width; at += 16) {
      const __m512 second = row + 1 < rows ? _mm512_loadu_ps(from + pitch + at) : _mm512_setzero_ps();
      const auto both = reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(second, _mm512_loadu_ps(from + at)));
      _mm512_storeu_si512(to + at, _mm512_permutexvar_epi16(order, both));
    }
  }
}

/// Rounds neighbours within each row into pairs.
void pair_columns(float* to, int64_t width, const float* from, int64_t pitch, int64_t rows, int64_t columns) {
  using L = Lanes<float>;
  for (int64_t row = 0; row < rows; ++row, from += pitch, to += width) {
    for (int64_t at = 0; at < columns; at += 32) {
      const L second = at + 16 < columns ? L::load(from + at + 16, columns - at - 16) : L(0);
      _mm512_storeu_si512(to + at / 2,
                          reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(second.v, L::load(from + at, columns - at).v)));
    }
  }
}

void multiply_in_pairs(TileMatmul<float> p) {
  constexpr int64_t capacity = 64 * 256 / 2;
  alignas(64) float left[capacity], right[capacity];
  const int64_t pairs = ceil_div<int64_t>(p.depth, 2);
  pair_rows(right, p.width, p.b, p.width, p.depth);
  if (p.a_depth_stride == 1) {
    const int64_t width = ceil_div<int64_t>(pairs, 16) * 16;
    pair_columns(left, width, p.a, p.a_row_stride, p.rows, p.depth);
    p.a_row_stride = width;
  } else {
    const int64_t width = ceil_div<int64_t>(p.rows, 16) * 16;
    pair_rows(left, width, p.a, p.a_depth_stride, p.depth);
    p.a_depth_stride = width;
  }
  p.a = left;
  p.b = right;
  p.depth = pairs;
  multiply_tiles<true>(p);
}
#endif

}  // namespace

template <class T>
void TileMatmul<T>::run() const {
#ifdef __AVX512BF16__
  if constexpr (same_type<T, float>) {
    if (may_round) return multiply_in_pairs(*this);
  }
#endif
  multiply_tiles<false>(*this);
}

template struct TileMatmul<float>;
template struct TileMatmul<double>;

}  // namespace flashgrad::detail::cpu
