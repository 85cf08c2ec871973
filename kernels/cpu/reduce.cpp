// Sums, scans and extremes along the middle of [outer, n, inner].
#include <numeric>

#include "../backend/backend.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

/// Long float32 sums would lose digits, so they are kept in float64.
template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

/// The accumulators of some neighbouring columns. Each kind can `clear`, `add` the values at one step along the reduced
/// dimension, `merge` a later part's column into one of its own, and `write`.
template <class T, bool OfSquares = false>
struct Sums {
  static Total<T> term(Total<T> value) { return OfSquares ? value * value : value; }

  void clear(int64_t count) { std::fill_n(totals, count, 0); }
  void add(const T* values, int64_t count, int64_t /*step*/) {
    for (int64_t i = 0; i < count; ++i) totals[i] += term(values[i]);
  }
  void merge(int64_t column, const Sums& other, int64_t from, int64_t /*times*/, int64_t /*plus*/) {
    totals[column] += other.totals[from];
  }
  /// Reduces a dense run into one column, at once.
  void set(int64_t column, const T* values, int64_t count) {
    Total<T> total = 0;
    if (count < 16) {
      for (int64_t i = 0; i < count; ++i) total += term(values[i]);
    } else {
      constexpr int64_t chains = 32;
      Total<T> parts[chains] = {};
      int64_t at = 0;
      for (; at + chains <= count; at += chains) {
        for (int64_t i = 0; i < chains; ++i) parts[i] += term(values[at + i]);
      }
#pragma omp simd reduction(+ : total)
      for (int64_t i = at; i < count; ++i) total += term(values[i]);
#pragma omp simd reduction(+ : total)
      for (int64_t i = 0; i < chains; ++i) total += parts[i];  // NOLINT(modernize-loop-convert): OpenMP needs it
    }
    totals[column] = total;
  }
  /// Reduces each row into a column. It is never inlined, so that a fused kernel and an unfused reduction run the very
  /// same instructions.
  [[gnu::noinline]] void set_rows(const T* values, int64_t rows, int64_t n, int64_t pitch) {
    const auto across_rows = [&](auto narrow) {
      constexpr int width = decltype(narrow)::value;
#pragma omp simd
      for (int64_t row = 0; row < rows; ++row) {
        Total<T> total = 0;
        for (int i = 0; i < width; ++i) total += term(values[row * width + i]);
        totals[row] = total;
      }
    };
    if (pitch == n && with_narrow_width(n, across_rows)) return;
    for (int64_t row = 0; row < rows; ++row) set(row, values + row * pitch, n);
  }
  const Total<T>* results() const { return totals; }
  void write(const ReduceArgs& args, int64_t offset, int64_t count) const {
    write_row(args.out, offset, 1, count, totals);
  }

  Total<T> totals[piece];
};

/// NaN beats every number, and of equals the first wins.
template <class T, bool Largest>
struct Extremes {
  static bool beats(T value, T best) { return !(Largest ? value <= best : value >= best) & (best == best); }

  void clear(int64_t /*count*/) {}
  void add(const T* values, int64_t count, int64_t step) {
    if (step == 0) {
      std::copy_n(values, count, best);
      std::fill_n(positions, count, 0);
      return;
    }
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const bool wins = beats(values[i], best[i]);
      positions[i] = wins ? step : positions[i];
      best[i] = wins ? values[i] : best[i];
    }
  }
  /// `other`'s position p becomes p * times + plus.
  void merge(int64_t column, const Extremes& other, int64_t from, int64_t times, int64_t plus) {
    const int64_t position = other.positions[from] * times + plus;
    const T value = other.best[from];
    if (!beats(value, best[column]) && (beats(best[column], value) || position > positions[column])) return;
    best[column] = value;
    positions[column] = position;
  }
  void set(int64_t column, const T* values, int64_t count) {
    T top = values[0];
    int64_t position = 0;
    if (count < 16) {
      for (int64_t i = 1; i < count; ++i) {
        const bool wins = beats(values[i], top);
        position = wins ? i : position;
        top = wins ? values[i] : top;
      }
    } else {
      int nans = 0;
      if constexpr (Largest) {
#pragma omp simd reduction(max : top) reduction(| : nans)
        for (int64_t i = 0; i < count; ++i) top = values[i] > top ? values[i] : top, nans |= values[i] != values[i];
      } else {
#pragma omp simd reduction(min : top) reduction(| : nans)
        for (int64_t i = 0; i < count; ++i) top = values[i] < top ? values[i] : top, nans |= values[i] != values[i];
      }
      if (nans != 0 || wants_positions) {
        const auto n = static_cast<int>(count);
        int first = n;
        const T wanted = nans != 0 ? std::numeric_limits<T>::quiet_NaN() : top;
#pragma omp simd reduction(min : first)
        for (int i = 0; i < n; ++i)
          first = std::min(first, ((values[i] == wanted) | (values[i] != values[i])) != 0 ? i : n);
        position = first;
        top = values[first];
      }
    }
    best[column] = top;
    positions[column] = position;
  }
  void set_rows(const T* values, int64_t rows, int64_t n, int64_t pitch) {
    for (int64_t row = 0; row < rows; ++row) set(row, values + row * pitch, n);
  }
  const T* results() const { return best; }
  void write(const ReduceArgs& args, int64_t offset, int64_t count) const {
    write_row(args.out, offset, 1, count, best);
    if (args.positions) std::copy_n(positions, count, args.positions.as<int64_t>() + offset);
  }

  T best[piece];
  int64_t positions[piece];
  bool wants_positions = true;
};

template <class T, class Accumulators>
class Reducer {
 public:
  explicit Reducer(const ReduceArgs& args) : args_(args) {}

  void run() const {
    if (inner_ == 1 && n_ <= longest_fused_row) {
      return parallel_for(outer_, n_, [&](int64_t begin, int64_t end) { short_rows(begin, end); });
    }
    // With few outputs, the threads divide the reduced dimension; with many, they divide the outputs.
    const int64_t width = std::min(inner_, piece);
    const int64_t items = outer_ * ceil_div(inner_, width);
    const auto columns = [&](int64_t item, int parts) {
      const int64_t outer = item / ceil_div(inner_, width);
      const int64_t first = item % ceil_div(inner_, width) * width;
      const int64_t count = std::min(width, inner_ - first);
      const std::unique_ptr<Accumulators[]> shares(parts > 1 ? new Accumulators[parts - 1] : nullptr);
      Accumulators all;
      parallel_parts(parts, [&](int part) {
        steps(part == 0 ? all : shares[part - 1], (outer * n_ + n_ * part / parts) * inner_ + first, count,
              n_ * (part + 1) / parts - n_ * part / parts);
      });
      for (int part = 1; part < parts; ++part) {
        for (int64_t i = 0; i < count; ++i) all.merge(i, shares[part - 1], i, 1, n_ * part / parts);
      }
      all.write(args_, outer * inner_ + first, count);
    };
    if (items < num_threads()) {
      for (int64_t item = 0; item < items; ++item) columns(item, part_count(n_, width));
      return;
    }
    parallel_for(items, n_ * width, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) columns(item, 1);
    });
  }

 private:
  void short_rows(int64_t begin, int64_t end) const {
    const int64_t at_once = std::max<int64_t>(piece / std::max<int64_t>(n_, 1), 1);
    T scratch[longest_fused_row];
    Accumulators results;
    prepare(results);
    for (int64_t row = begin; row < end; row += at_once) {
      const int64_t rows = std::min(at_once, end - row);
      const T* values = read_row(args_.in, row * n_, 1, rows * n_, scratch);
      results.set_rows(values, rows, n_, n_);
      results.write(args_, row, rows);
    }
  }

  void prepare(Accumulators& accumulators) const {
    if constexpr (requires { accumulators.wants_positions; }) accumulators.wants_positions = bool(args_.positions);
  }

  /// Reduces `n` steps of `count` columns, from element `start` on.
  void steps(Accumulators& into, int64_t start, int64_t count, int64_t n) const {
    T scratch[piece];
    if (inner_ == 1) {
      prepare(into);
      for (int64_t done = 0; done < n; done += piece) {
        const int64_t length = std::min(piece, n - done);
        into.set(done == 0 ? 0 : 1, read_row(args_.in, start + done, 1, length, scratch), length);
        if (done > 0) into.merge(0, into, 1, 1, done);
      }
      return;
    }
    // Several short rows count as one long one, whose parts are merged afterwards.
    const int64_t folded = count == inner_ && count <= 64 && n * count >= 4096 ? 256 / count : 1;
    into.clear(folded * count);
    for (int64_t step = 0; step * folded < n; ++step) {
      const int64_t length = std::min(folded, n - step * folded) * count;
      into.add(read_row(args_.in, start + step * folded * inner_, 1, length, scratch), length, step);
    }
    if (folded == 1) return;
    if constexpr (requires { into.positions; }) {
      for (int64_t i = 0; i < count; ++i) into.positions[i] *= folded;
    }
    for (int64_t i = count; i < folded * count; ++i) into.merge(i % count, into, i, folded, i / count);
  }

  const ReduceArgs& args_;
  const int64_t outer_ = args_.in.shape[0], n_ = args_.in.shape[1], inner_ = args_.in.shape[2];
};

/// `next(total, at, step)` gives a line's running total after its element number `step`, which is at offset `at`.
template <class Out, class Next>
void scan_lines(const ScanArgs& args, Total<Out> initial, Next next) {
  constexpr int64_t width = 256;
  const int64_t n = args.out.shape[1], inner = args.out.shape[2], runs = ceil_div(inner, width);
  const int64_t start = args.reverse ? (n - 1) * inner : 0, stride = args.reverse ? -inner : inner;
  Out* out = args.out.as<Out>();
  const auto advance = [=](Total<Out>& total, int64_t at, int64_t step) {
    out[at] = convert<Out>(total = next(total, at, step));
  };
  parallel_for(args.out.shape[0] * runs, n * std::min(width, inner), [=](int64_t begin, int64_t end) {
    if (inner == 1) {
      // Each step depends on the one before it, so several rows are interleaved to hide the latency.
      const auto scan_rows = [=](int64_t first, auto rows) {
        constexpr int count = decltype(rows)::value;
        Total<Out> totals[count];
        std::fill_n(totals, count, initial);
        for (int64_t step = 0, at = first * n + start; step < n; ++step, at += stride) {
#pragma GCC unroll 4
          for (int row = 0; row < count; ++row) advance(totals[row], at + row * n, step);
        }
      };
      for (; begin + 4 <= end; begin += 4) scan_rows(begin, std::integral_constant<int, 4>());
      for (; begin < end; ++begin) scan_rows(begin, std::integral_constant<int, 1>());
      return;
    }
    for (int64_t item = begin; item < end; ++item) {
      const int64_t first = item % runs * width, count = std::min(width, inner - first);
      Total<Out> totals[width];
      std::fill_n(totals, count, initial);
      for (int64_t step = 0, at = item / runs * n * inner + first + start; step < n; ++step, at += stride) {
        for (int64_t i = 0; i < count; ++i) advance(totals[i], at + i, step);
      }
    }
  });
}

template <class In>
void scan_as(const ScanArgs& args) {
  using Out = std::conditional_t<std::is_integral_v<In>, int64_t, In>;
  using T = Total<Out>;
  const In* in = args.in.as<In>();
  const Out* factors = args.factors.as<Out>();
  if (factors == nullptr) {
    return scan_lines<Out>(args, 0, [=](T total, int64_t at, int64_t) { return total + convert<T>(in[at]); });
  }
  if constexpr (std::is_same_v<In, Out>) {
    if (in == nullptr) {
      return scan_lines<Out>(args, 1, [=](T total, int64_t at, int64_t) { return total * convert<T>(factors[at]); });
    }
    const int64_t behind = args.reverse ? args.out.shape[2] : 0;
    scan_lines<Out>(args, 0, [=](T total, int64_t at, int64_t step) {
      return (step == 0 ? total : total * convert<T>(factors[at + behind])) + convert<T>(in[at]);
    });
  }
}

/// Calls `visit` with a null pointer to the accumulators, and a value of the type that they are given.
template <class Visit>
void with_accumulators(Combine combine, DType dtype, Visit visit) {
  if (combine == Combine::sum_of_squares) {
    return with_compute_type(dtype, [&]<class T>(T type) { visit(static_cast<Sums<T, true>*>(nullptr), type); });
  }
  const auto choose = [&]<class T>(T type) {
    if (combine == Combine::sum) return visit(static_cast<Sums<T>*>(nullptr), type);
    if (combine == Combine::max) return visit(static_cast<Extremes<T, true>*>(nullptr), type);
    visit(static_cast<Extremes<T, false>*>(nullptr), type);
  };
  element_size(dtype) == 1 ? choose(uint8_t{}) : with_wide_type(dtype, choose);
}

template <class Accumulators, class In, class Out>
void reduce_lines(int64_t rows, int64_t columns, const std::array<Lines, 4>& operands) {
  Accumulators accumulators;
  if constexpr (requires { accumulators.wants_positions; }) accumulators.wants_positions = false;
  accumulators.set_rows(static_cast<const In*>(operands[1].data), rows, columns, operands[1].pitch);
  std::copy_n(accumulators.results(), rows, static_cast<Out*>(operands[0].data));
}

}  // namespace

FormulaLoop reduction_loop(Combine combine, DType out, DType in) {
  FormulaLoop loop = nullptr;
  with_accumulators(combine, in, [&]<class Accumulators, class In>(Accumulators*, In) {
    if constexpr (std::is_floating_point_v<In>) {
      with_compute_type(out, [&]<class Out>(Out) { loop = reduce_lines<Accumulators, In, Out>; });
    }
  });
  return loop;
}

void CpuBackend::reduce(const ReduceArgs& args) {
  if (args.out.numel() == 0) return;
  with_accumulators(args.combine, args.in.dtype,
                    [&]<class Accumulators, class T>(Accumulators*, T) { Reducer<T, Accumulators>(args).run(); });
}

void CpuBackend::scan(const ScanArgs& args) {
  if (args.out.numel() == 0) return;
  with_stored_type((args.in ? args.in : args.out).dtype, [&]<class In>(In) { scan_as<In>(args); });
}

}  // namespace flashgrad::detail::cpu
