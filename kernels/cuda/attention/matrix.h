// Matrices in shared memory, for the simple kernels. The whole block calls each function, and its threads divide the
// elements among them. Nothing here waits for other threads: all barriers are in the kernels.
#pragma once

#include "problem.h"

namespace flashgrad::detail::cuda::flash {

inline constexpr int simple_threads = 256;
inline constexpr int simple_warps = simple_threads / warp_size;

template <class Real>
struct Matrix {
  Real* data;
  int rows, columns;
  int row_stride, column_stride;

  FG_DEVICE Real& operator()(int i, int j = 0) const { return data[i * row_stride + j * column_stride]; }
  FG_DEVICE Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }

  /// Calls visit(i, j) once for each element.
  template <class Visit>
  FG_DEVICE void for_each(Visit visit) const {
    for (int at = thread_index(); at < rows * columns; at += simple_threads) visit(at / columns, at % columns);
  }

  FG_DEVICE void fill(Real value) const {
    for_each([&](int i, int j) { (*this)(i, j) = value; });
  }

  /// Rows that the tensor lacks become zeros.
  template <class T>
  FG_DEVICE void load(Slab<T> from) const {
    for_each([&](int i, int j) { (*this)(i, j) = i < from.rows ? convert<Real>(from.row(i)[j]) : 0; });
  }

  template <class T>
  FG_DEVICE void store(Slab<T> to) const {
    for_each([&](int i, int j) {
      if (i < to.rows) to.row(i)[j] = convert<T>((*this)(i, j));
    });
  }
};

/// An odd stride puts the elements of a column in different banks.
FG_PORTABLE constexpr int padded_columns(int columns) { return columns | 1; }

/// Hands out the block's shared memory as matrices of one height.
template <class Real>
struct SharedMatrices {
  int rows;
  Real* unused = &shared_memory<Real>();

  FG_DEVICE Matrix<Real> take(int columns) {
    const Matrix<Real> matrix{unused, rows, columns, padded_columns(columns), 1};
    unused += rows * padded_columns(columns);
    return matrix;
  }
};

/// Calls use(i, j, value) once for each element of the matmul a b, where a has an even number of rows. A thread works
/// on four elements at a time, which halves its reads.
template <class Real, class Use>
FG_DEVICE void multiply(Matrix<Real> a, Matrix<Real> b, Use use) {
  const int half_rows = a.rows / 2;
  const int half_columns = ceil_div(b.columns, 2);
  for (int at = thread_index(); at < half_rows * half_columns; at += simple_threads) {
    const int upper = at / half_columns;
    const int lower = upper + half_rows;
    const int left = at % half_columns;
    const int right = smaller(left + half_columns, b.columns - 1);
    Real sums[2][2] = {};
    for (int n = 0; n < a.columns; ++n) {
      sums[0][0] += a(upper, n) * b(n, left);
      sums[0][1] += a(upper, n) * b(n, right);
      sums[1][0] += a(lower, n) * b(n, left);
      sums[1][1] += a(lower, n) * b(n, right);
    }
    use(upper, left, sums[0][0]);
    use(lower, left, sums[1][0]);
    if (left + half_columns == b.columns) continue;
    use(upper, right, sums[0][1]);
    use(lower, right, sums[1][1]);
  }
}

}  // namespace flashgrad::detail::cuda::flash
