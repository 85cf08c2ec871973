// One thread's dense matmul: through OpenBLAS where that is safe, oneDNN for bfloat16, and otherwise Eigen.
#pragma once

#include <cstdint>

#include "../portable/scalar.h"

namespace flashgrad::detail::cpu {

/// Either the rows or the columns are contiguous, and `stride` apart.
template <class T>
struct Block {
  T* data;
  int64_t rows;
  int64_t columns;
  int64_t stride;
  bool by_columns = false;

  Block part(int64_t row, int64_t row_count, int64_t column, int64_t column_count) const {
    return {data + (by_columns ? column * stride + row : row * stride + column), row_count, column_count, stride,
            by_columns};
  }
  Block transposed() const { return {data, columns, rows, stride, !by_columns}; }
};

/// out = alpha a b + beta out, for a row-major `out`. With a beta of 0, what `out` held is not read.
template <class T>
void gemm(T alpha, const Block<const T>& a, const Block<const T>& b, T beta, const Block<T>& out);
template <class Half>
requires is_half_type<Half>
void gemm(float alpha, const Block<const Half>& a, const Block<const Half>& b, float beta, const Block<float>& out);

/// The same for at most `few_rows` rows, at the speed at which b can be read. Several threads are allowed only for a
/// column-major b, as a linear layer has.
template <class T>
void multiply_few_rows(Wide<T> alpha, const Block<const T>& a, const Block<const T>& b, Wide<T> beta,
                       const Block<Wide<T>>& out, int threads = 1);

/// The same if a row of `out` fits one register. Returns false if it does not, or there are too few rows to gain.
template <class T>
bool multiply_few_columns(T alpha, const Block<const T>& a, const Block<const T>& b, T beta, const Block<T>& out);

}  // namespace flashgrad::detail::cpu
