// Products of a few rows, as in decoding. b is read once, in the order of its memory, and never packed.
#include "../runtime/runtime.h"
#include "gemm.h"
#include "lanes.h"

namespace flashgrad::detail::cpu {
namespace {

/// How many of b's lines are read side by side. They lie far apart, since the memory serves several streams faster than
/// one.
constexpr int lines_at_once = 4;

/// How many elements ahead to prefetch. The processor's own prefetching stops at the end of each page.
template <class T>
int64_t lead_for(int64_t length, int64_t stride) {
  constexpr int64_t lead = 1024 / sizeof(T);
  return length == stride || length >= 4 * lead ? lead : stride;
}

/// sums[row][line] = a[row] . b[line], for b's contiguous columns.
template <int Rows, class W, class T>
void dot_lines(const W* a, int64_t depth, const T* const* lines, int64_t ahead, W* sums, int64_t pitch,
               const int64_t* columns) {
  using L = Lanes<W>;
  L totals[Rows][lines_at_once];
#pragma GCC unroll 16
  for (int i = 0; i < Rows * lines_at_once; ++i) totals[i / lines_at_once][i % lines_at_once] = L(0);
  for_lanes<W>(depth, [&](int64_t at, auto n) {
#pragma GCC unroll 4
    for (int line = 0; line < lines_at_once; ++line) {
      __builtin_prefetch(lines[line] + at + ahead);
      const L right = load_floats(lines[line] + at, n);
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row)
        totals[row][line] = totals[row][line] + L::load(a + row * depth + at, n) * right;
    }
  });
#pragma GCC unroll 16
  for (int i = 0; i < Rows * lines_at_once; ++i) {
    const int row = i / lines_at_once, line = i % lines_at_once;
    sums[row * pitch + columns[line]] = totals[row][line].sum();
  }
}

template <class W, class T>
void by_columns(const W* a, int64_t rows, const Block<const T>& b, W* sums) {
  constexpr int most_rows = math::register_bytes == 64 ? 4 : 2;
  const int64_t depth = b.rows;
  const int64_t ahead = lead_for<T>(depth, b.stride), apart = ceil_div<int64_t>(b.columns, lines_at_once);
  for (int64_t first = 0; first < apart; ++first) {
    int64_t columns[lines_at_once];
    const T* lines[lines_at_once];
    for (int i = 0; i < lines_at_once; ++i) {
      columns[i] = std::min(first + i * apart, b.columns - 1);
      lines[i] = b.data + columns[i] * b.stride;
    }
    int64_t row = 0;
    for (; row + most_rows <= rows; row += most_rows) {
      dot_lines<most_rows>(a + row * depth, depth, lines, ahead, sums + row * b.columns, b.columns, columns);
    }
    for (; row < rows; ++row)
      dot_lines<1>(a + row * depth, depth, lines, ahead, sums + row * b.columns, b.columns, columns);
  }
}

template <class W, class T>
void by_rows(const W* a, int64_t rows, const Block<const T>& b, W* sums) {
  using L = Lanes<W>;
  const int64_t depth = b.rows, columns = b.columns, stride = b.stride;
  const int64_t ahead = lead_for<T>(columns, stride), apart = depth / lines_at_once;
  std::fill_n(sums, rows * columns, 0);
  const auto add_lines = [&](int64_t step, auto at_once) {
    constexpr int count = decltype(at_once)::value;
    const T* lines = b.data + step * stride;
    for (int64_t row = 0; row < rows; ++row) {
      L factors[lines_at_once];
      for (int i = 0; i < count; ++i) factors[i] = L::broadcast(a[row * depth + step + i * apart]);
      W* to = sums + row * columns;
      for_lanes<W>(columns, [&](int64_t at, auto n) {
        L sum(0);
#pragma GCC unroll 4
        for (int i = 0; i < count; ++i) {
          __builtin_prefetch(lines + i * apart * stride + at + ahead);
          sum = sum + factors[i] * load_floats(lines + i * apart * stride + at, n);
        }
        (L::load(to + at, n) + sum).store(to + at, n);
      });
    }
  };
  for (int64_t step = 0; step < apart; ++step) add_lines(step, std::integral_constant<int, lines_at_once>{});
  for (int64_t step = apart * lines_at_once; step < depth; ++step) add_lines(step, std::integral_constant<int, 1>{});
}

}  // namespace

template <class T>
void multiply_few_rows(Wide<T> alpha, const Block<const T>& a, const Block<const T>& b, Wide<T> beta,
                       const Block<Wide<T>>& out) {
  using W = Wide<T>;
  const Buffer scratch(Device::cpu, a.rows * (a.columns + b.columns) * sizeof(W));
  W* left = scratch.data<W>();
  W* sums = left + a.rows * a.columns;
  for (int64_t row = 0; row < a.rows; ++row) {
    const T* from = a.part(row, 1, 0, a.columns).data;
    const int64_t step = a.by_columns ? a.stride : 1;
    for (int64_t i = 0; i < a.columns; ++i) left[row * a.columns + i] = convert<W>(from[i * step]);
  }
  b.by_columns ? by_columns(left, a.rows, b, sums) : by_rows(left, a.rows, b, sums);
  for (int64_t row = 0; row < a.rows; ++row) {
    W* to = out.part(row, 1, 0, out.columns).data;
    const W* from = sums + row * b.columns;
    const int64_t step = out.by_columns ? out.stride : 1;
    for (int64_t i = 0; i < out.columns; ++i) to[i * step] = alpha * from[i] + (beta == 0 ? 0 : beta * to[i * step]);
  }
}

#define FG_INSTANTIATE_FEW_ROWS(T)                                                                \
  template void multiply_few_rows(Wide<T>, const Block<const T>&, const Block<const T>&, Wide<T>, \
                                  const Block<Wide<T>>&);
FG_INSTANTIATE_FEW_ROWS(BFloat16)
FG_INSTANTIATE_FEW_ROWS(Float16)
FG_INSTANTIATE_FEW_ROWS(float)
FG_INSTANTIATE_FEW_ROWS(double)

}  // namespace flashgrad::detail::cpu
