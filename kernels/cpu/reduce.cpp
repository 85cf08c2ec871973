// Kernels that walk along one dimension: reductions, running sums and sorting.
#include <numeric>

#include "../backend.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

/// Long float32 sums would lose digits, so they are kept in float64.
template <class T>
using Total = std::conditional_t<same_type<T, int64_t>, int64_t, double>;

template <class T>
Total<T> sum_run(const View& in, int64_t begin, int64_t end) {
  T scratch[piece];
  Total<T> total = 0;
  for (int64_t first = begin; first < end; first += piece) {
    const int64_t count = std::min(piece, end - first);
    const T* values = read_row(in, first, 1, count, scratch);
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; ++i) total += values[i];
  }
  return total;
}

template <class T>
void sum_rows(const ReduceArgs& args) {
  const int64_t rows = args.in.shape[0];
  const int64_t n = args.in.shape[1];
  parallel_for(rows, n, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int parts = rows == 1 ? part_count(n, 1) : 1;
      std::vector<Total<T>> shares(parts);
      parallel_parts(parts, [&](int part) {
        shares[part] = sum_run<T>(args.in, row * n + n * part / parts, row * n + n * (part + 1) / parts);
      });
      const Total<T> total = std::accumulate(shares.begin(), shares.end(), Total<T>{0});
      write_row(args.out, row, 1, 1, &total);
    }
  });
}

/// Calls `body(outer, first, count)` for runs of neighbouring columns of [outer, n, inner].
template <class Body>
void for_column_runs(const Shape& shape, const Body& body) {
  const int64_t inner = shape[2];
  const int64_t run = 128;
  const int64_t runs = ceil_div(inner, run);
  parallel_for(shape[0] * runs, shape[1] * std::min(run, inner), [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t first = item % runs * run;
      body(item / runs, first, std::min(run, inner - first));
    }
  });
}

/// Adds up the columns' values, and calls `after(offset)` after each step of the way.
template <class T, class After>
void add_down_columns(const View& in, int64_t start, int64_t count, bool reverse, Total<T>* totals, After after) {
  T scratch[piece];
  const int64_t n = in.shape[1];
  std::fill_n(totals, count, 0);
  for (int64_t step = 0; step < n; ++step) {
    const int64_t offset = start + (reverse ? n - 1 - step : step) * in.shape[2];
    const T* values = read_row(in, offset, 1, count, scratch);
    for (int64_t i = 0; i < count; ++i) totals[i] += values[i];
    after(offset);
  }
}

template <class T>
void sum_columns(const ReduceArgs& args) {
  const Shape& shape = args.in.shape;
  for_column_runs(shape, [&](int64_t outer, int64_t first, int64_t count) {
    Total<T> totals[piece];
    add_down_columns<T>(args.in, outer * shape[1] * shape[2] + first, count, false, totals, [](int64_t) {});
    write_row(args.out, outer * shape[2] + first, 1, count, totals);
  });
}

/// Orders NaN after every number.
template <class T>
bool sorts_before(T a, T b) {
  return a < b || (a == a && b != b);
}

template <class T>
void find_extremes(const ReduceArgs& args) {
  const int64_t n = args.in.shape[1];
  const int64_t inner = args.in.shape[2];
  parallel_for(args.out.numel(), n, [&](int64_t begin, int64_t end) {
    std::vector<T> scratch(n);
    for (int64_t item = begin; item < end; ++item) {
      const T* values = read_row(args.in, item / inner * n * inner + item % inner, inner, n, scratch.data());
      int64_t best = 0;
      for (int64_t i = 1; i < n && values[best] == values[best]; ++i) {
        const bool holds = args.combine == Combine::max ? values[i] <= values[best] : values[i] >= values[best];
        if (!holds) best = i;
      }
      write_row(args.out, item, 1, 1, values + best);
      if (args.positions) args.positions.as<int64_t>()[item] = best;
    }
  });
}

}  // namespace

void CpuBackend::reduce(const ReduceArgs& args) {
  with_wide_type(args.in.dtype, [&]<class T>(T) {
    if (args.combine != Combine::sum) return find_extremes<T>(args);
    if (args.in.shape[2] == 1) return sum_rows<T>(args);
    sum_columns<T>(args);
  });
}

void CpuBackend::scan(const ScanArgs& args) {
  const Shape& shape = args.in.shape;
  with_wide_type(args.in.dtype, [&]<class T>(T) {
    for_column_runs(shape, [&](int64_t outer, int64_t first, int64_t count) {
      Total<T> totals[piece];
      add_down_columns<T>(args.in, outer * shape[1] * shape[2] + first, count, args.reverse, totals,
                          [&](int64_t offset) { write_row(args.out, offset, 1, count, totals); });
    });
  });
}

void CpuBackend::sort(const SortArgs& args) {
  const int64_t n = args.in.shape[1];
  with_wide_type(args.in.dtype, [&]<class T>(T) {
    parallel_for(args.in.shape[0], 16 * n, [&](int64_t begin, int64_t end) {
      Rows<T> rows(args.in, n);
      for (int64_t row = begin; row < end; ++row) {
        const T* values = rows.read(row);
        int64_t* positions = args.positions.as<int64_t>() + row * n;
        std::iota(positions, positions + n, 0);
        std::stable_sort(positions, positions + n, [&](int64_t a, int64_t b) {
          return args.descending ? sorts_before(values[b], values[a]) : sorts_before(values[a], values[b]);
        });
      }
    });
  });
}

}  // namespace flashgrad::detail::cpu
