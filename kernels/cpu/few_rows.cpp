// Matmuls of a few rows, as in decoding. b is read once, in the order of its memory, and never packed.
#include <bit>

#include "gemm.h"
#include "lanes.h"
#include "parallel.h"
#include "spinning_pool.h"
#include "stealable_shares.h"

namespace flashgrad::detail::cpu {
namespace {

/// How many of b's lines are read side by side.
constexpr int lines_at_once = streams_per_thread;

/// How many elements ahead to prefetch. The processor's own prefetching stops at the end of each page.
template <class T>
int64_t lead_for(int64_t length, int64_t stride) {
  constexpr int64_t lead = 2048 / sizeof(T);
  return length == stride || length >= 2 * lead ? lead : stride;
}

/// A register of bfloat16 widens fastest into its even and its odd elements, with a shift and a mask. This is how many
/// of a line's elements are read that way.
template <class T>
int64_t paired_length(int64_t depth) {
  constexpr int64_t pair = 2 * math::Floats::count;
  return same_type<T, BFloat16> && std::endian::native == std::endian::little ? depth / pair * pair : 0;
}

/// Widens a row of a, and reorders its first `paired` elements into even and odd ones to match.
template <class W, class T>
FG_PORTABLE void widen_row(W* to, const T* from, int64_t step, int64_t depth, int64_t paired) {
  constexpr int lanes = Lanes<W>::count;
  for (int64_t at = 0; at < paired; at += 2 * lanes) {
    for (int i = 0; i < lanes; ++i) {
      to[at + i] = convert<W>(from[(at + 2 * i) * step]);
      to[at + lanes + i] = convert<W>(from[(at + 2 * i + 1) * step]);
    }
  }
  for (int64_t i = paired; i < depth; ++i) to[i] = convert<W>(from[i * step]);
}

/// sums[row][line] = a[row] . b[line], for b's contiguous columns.
template <int Rows, class W, class T>
void dot_lines(const W* a, int64_t depth, const T* const* lines, int64_t ahead, W* sums, int64_t pitch,
               const int64_t* columns) {
  using L = Lanes<W>;
  L totals[Rows][lines_at_once];
#pragma GCC unroll 16
  for (int i = 0; i < Rows * lines_at_once; ++i) totals[i / lines_at_once][i % lines_at_once] = L(0);
  const int64_t paired = paired_length<T>(depth);
  if constexpr (same_type<T, BFloat16>) {
    for (int64_t at = 0; at < paired; at += 2 * L::count) {
#pragma GCC unroll 4
      for (int line = 0; line < lines_at_once; ++line) {
        __builtin_prefetch(lines[line] + at + ahead);
        math::Words words;
        std::memcpy(&words, lines[line] + at, sizeof words);
        const L even = reinterpret_cast<typename L::Vector>(words << 16);
        const L odd = reinterpret_cast<typename L::Vector>(words & 0xFFFF0000U);
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          const W* left = a + row * depth + at;
          totals[row][line] = totals[row][line] + L::load(left) * even + L::load(left + L::count) * odd;
        }
      }
    }
  }
  for_lanes<W>(depth - paired, [&](int64_t past_pairs, auto n) {
    const int64_t at = paired + past_pairs;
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

/// a's rows, side by side and widened.
template <class T>
class WideRows : public Workspace<Wide<T>> {
 public:
  WideRows(const Block<const T>& a, int64_t paired) : Workspace<Wide<T>>(a.rows * a.columns) {
    for (int64_t row = 0; row < a.rows; ++row) {
      const T* from = a.part(row, 1, 0, a.columns).data;
      Wide<T>* to = this->data() + row * a.columns;
      // A constant step lets the compiler vectorise the usual case.
      a.by_columns ? widen_row(to, from, a.stride, a.columns, paired) : widen_row(to, from, 1, a.columns, paired);
    }
  }
};

template <class W, class T>
void by_columns(const Block<const T>& a, const Block<const T>& b, W* sums, int threads) {
  constexpr int most_rows = math::register_bytes == 64 ? 4 : 2;
  const int64_t rows = a.rows, depth = b.rows;
  const int64_t ahead = lead_for<T>(depth, b.stride), apart = ceil_div<int64_t>(b.columns, lines_at_once);
  if (SpinningPool* pool = SpinningPool::current(); pool != nullptr && threads > 1)
    pool->will_read(b.data, b.columns * b.stride * sizeof(T));
  // Pieces of about 32 KiB take a microsecond.
  const StealableShares shares(apart, threads, ceil_div<int64_t>(32768 / sizeof(T) / lines_at_once, depth));
  parallel_parts(threads, [=, &shares](int part) {
    const WideRows left(a, paired_length<T>(depth));
    shares.take(part, [&](int64_t first) {
      int64_t columns[lines_at_once];
      const T* lines[lines_at_once];
      for (int i = 0; i < lines_at_once; ++i) {
        // Past the last column, it repeats the first one.
        columns[i] = first + i * apart < b.columns ? first + i * apart : first;
        lines[i] = b.data + columns[i] * b.stride;
      }
      int64_t row = 0;
      for (; row + most_rows <= rows; row += most_rows)
        dot_lines<most_rows>(left.data() + row * depth, depth, lines, ahead, sums + row * b.columns, b.columns,
                             columns);
      for (; row < rows; ++row)
        dot_lines<1>(left.data() + row * depth, depth, lines, ahead, sums + row * b.columns, b.columns, columns);
    });
  });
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
                       const Block<Wide<T>>& out, int threads) {
  using W = Wide<T>;
  const bool sums_are_out = alpha == 1 && beta == 0 && !out.by_columns && out.stride == b.columns;
  const Workspace<W> scratch(sums_are_out ? 0 : a.rows * b.columns);
  W* sums = sums_are_out ? out.data : scratch.data();
  b.by_columns ? by_columns(a, b, sums, threads) : by_rows(WideRows(a, 0).data(), a.rows, b, sums);
  for (int64_t row = 0; row < a.rows && !sums_are_out; ++row) {
    W* to = out.part(row, 1, 0, out.columns).data;
    const W* from = sums + row * b.columns;
    const int64_t step = out.by_columns ? out.stride : 1;
    for (int64_t i = 0; i < out.columns; ++i) to[i * step] = alpha * from[i] + (beta == 0 ? 0 : beta * to[i * step]);
  }
}

#define FG_INSTANTIATE_FEW_ROWS(T)                                                                \
  template void multiply_few_rows(Wide<T>, const Block<const T>&, const Block<const T>&, Wide<T>, \
                                  const Block<Wide<T>>&, int);
FG_INSTANTIATE_FEW_ROWS(BFloat16)
FG_INSTANTIATE_FEW_ROWS(Float16)
FG_INSTANTIATE_FEW_ROWS(float)
FG_INSTANTIATE_FEW_ROWS(double)

}  // namespace flashgrad::detail::cpu
