// Matmuls whose output rows fit one register, as in a classifier's last layer. a is read once, in place, and never
// packed.
#include "gemm.h"
#include "lanes.h"

namespace flashgrad::detail::cpu {
namespace {

/// `b` has one register for each of a's columns.
template <int Rows, class T>
void multiply_narrow_rows(T alpha, const Block<const T>& a, const Lanes<T>* b, T beta, const Block<T>& out) {
  using L = Lanes<T>;
  const int64_t down = a.by_columns ? 1 : a.stride, across = a.by_columns ? a.stride : 1;
  L sums[Rows];
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) sums[row] = L(0);
  for (int64_t step = 0; step < a.columns; ++step) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row)
      sums[row] = sums[row] + L::broadcast(a.data[row * down + step * across]) * b[step];
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    sums[row] = sums[row] * L::broadcast(alpha);
    if (beta != 0) sums[row] = sums[row] + L::broadcast(beta) * L::load(out.data + row * out.stride, out.columns);
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) sums[row].store(out.data + row * out.stride, out.columns);
}

}  // namespace

template <class T>
bool multiply_few_columns(T alpha, const Block<const T>& a, const Block<const T>& b, T beta, const Block<T>& out) {
  using L = Lanes<T>;
  if (b.columns > L::count || a.rows < 8 || a.columns == 0) return false;
  constexpr int64_t most_steps = 256;
  L packed[most_steps];
  for (int64_t first = 0; first < a.columns; first += most_steps, beta = 1) {
    const int64_t steps = std::min(most_steps, a.columns - first);
    for (int64_t step = 0; step < steps; ++step) {
      const T* from = b.part(first + step, 1, 0, b.columns).data;
      packed[step] = b.by_columns ? L(0) : L::load(from, b.columns);
      for (int i = 0; b.by_columns && i < b.columns; ++i) packed[step].v[i] = from[i * b.stride];
    }
    int64_t row = 0;
    for (; row + 8 <= a.rows; row += 8)
      multiply_narrow_rows<8>(alpha, a.part(row, 8, first, steps), packed, beta, out.part(row, 8, 0, out.columns));
    for (; row < a.rows; ++row)
      multiply_narrow_rows<1>(alpha, a.part(row, 1, first, steps), packed, beta, out.part(row, 1, 0, out.columns));
  }
  return true;
}

template bool multiply_few_columns(float, const Block<const float>&, const Block<const float>&, float,
                                   const Block<float>&);
template bool multiply_few_columns(double, const Block<const double>&, const Block<const double>&, double,
                                   const Block<double>&);

}  // namespace flashgrad::detail::cpu
