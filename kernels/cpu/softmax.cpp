#include <functional>

#include "../backend/backend.h"
#include "lane_math.h"
#include "parallel.h"
#include "patches.h"

namespace flashgrad::detail::cpu {
namespace {

/// A softmax over `n` steps of `width` independent, dense columns. With few columns, as for a single row, a register
/// holds several steps.
template <class T>
class Softmax {
  using L = Lanes<T>;

 public:
  Softmax(bool log, int64_t n, int64_t width)
      : log_(log), n_(n), width_(width), pitch_(n < L::count ? width : std::max(L::count / width * width, width)) {}

  void forward(T* out, const T* in) const {
    each_line([&](int64_t start) {
      const L top = fold_to_maximum(start, L(-math::infinity<double>()), [&](auto at, L most) {
        const L value = at(in, -math::infinity<T>());
        return select(value > most, value, most);
      });
      const L total = sum(start, [&](auto at, auto put) {
        const L weight = math::exp(at(in, -math::infinity<T>()) - top);
        if (!log_) put(out, weight);
        return weight;
      });
      const L by = log_ ? math::log(total) : L(1) / total;
      walk(start, 0, n_, [&](auto at, auto put) { put(out, log_ ? at(in, 0) - top - by : at(out, 0) * by); });
    });
  }

  void backward(T* out, const T* result, const T* dout) const {
    each_line([&](int64_t start) {
      const L total = sum(start, [&](auto at, auto) { return log_ ? at(dout, 0) : at(dout, 0) * at(result, 0); });
      walk(start, 0, n_, [&](auto at, auto put) {
        put(out, log_ ? at(dout, 0) - math::exp(at(result, 0)) * total : at(result, 0) * (at(dout, 0) - total));
      });
    });
  }

 private:
  template <class Body>
  FG_PORTABLE void each_line(Body body) const {
    for (int64_t start = 0; start < width_; start += L::count) body(start);
  }

  /// Calls `body(load, store)` for each register of some steps.
  template <class Body>
  FG_PORTABLE void walk(int64_t start, int64_t first, int64_t count, Body body) const {
    const auto visit = [&](int64_t at, auto n) {
      body([&](const T* from, T rest) { return L::load(from + at, n, rest); },
           [&](T* to, L x) { x.store(to + at, n); });
    };
    const int64_t pitch = pitch_, begin = first * width_, end = begin + count * width_;
    if (pitch == L::count) return for_lanes<T>(end - begin, [&](int64_t at, auto n) { visit(begin + at, n); });
    for (int64_t at = begin + start; at < end; at += pitch) visit(at, std::min(pitch - start, end - at));
  }

  /// Combines the lanes that hold the same column with `join`, and gives each of them the result.
  template <class Join>
  FG_PORTABLE L by_column(L value, Join join) const {
    if (pitch_ == width_) return value;
    auto lanes = value.array();
    for (int64_t i = pitch_ - 1; i >= width_; --i) lanes[i - width_] = join(lanes[i - width_], lanes[i]);
    for (int64_t i = width_; i < pitch_; ++i) lanes[i] = lanes[i - width_];
    return L::of(lanes);
  }

  template <class Step>
  FG_PORTABLE L fold_to_maximum(int64_t start, L value, Step step) const {
    walk(start, 0, n_, [&](auto at, auto) { value = step(at, value); });
    return width_ == 1 ? L::broadcast(value.max()) : by_column(value, [](T a, T b) { return std::max(a, b); });
  }

  /// Blocked summation: otherwise a long line's small terms would be rounded away beside its running total.
  template <class Term>
  FG_PORTABLE L sum(int64_t start, Term term) const {
    constexpr int64_t block = 512;
    L total(0), lost(0);
    for (int64_t first = 0; first < n_; first += block) {
      L part = lost;
      walk(start, first, std::min(block, n_ - first), [&](auto at, auto put) { part = part + term(at, put); });
      const L before = total;
      total = total + part;
      lost = select(total - total == L(0), part - (total - before), L(0));
    }
    return width_ == 1 ? L::broadcast(total.sum()) : by_column(total, std::plus<T>());
  }

  bool log_;
  int64_t n_, width_;
  int64_t pitch_;  ///< from one register of a line to the next
};

template <class T>
void softmax_as(const SoftmaxArgs& args) {
  const int64_t outer = args.in.shape[0], n = args.in.shape[1], inner = args.in.shape[2];
  // Rows shorter than a register go side by side, as columns do.
  const bool across_rows = inner == 1 && n < Lanes<T>::count;
  const auto arranged = [&](const View& view) {
    return across_rows ? View{view.data, view.dtype, {1, n, outer}, {0, 1, n}} : view;
  };
  const View in = arranged(args.in), dout = arranged(args.dout), out = arranged(args.out);
  const int64_t columns = in.shape[2];
  const int64_t band = std::min<int64_t>(columns, across_rows ? 128 : 32), bands = ceil_div(columns, band);

  parallel_for(in.shape[0] * bands, 4 * n * band, [&](int64_t begin, int64_t end) {
    const Buffer buffer(Device::cpu, 3 * n * band * sizeof(T));
    T* scratch = buffer.data<T>();
    for (int64_t item = begin; item < end; ++item) {
      const int64_t first = item % bands * band;
      const Patch patch{item / bands, 0, n, first, std::min(band, columns - first)};
      const Softmax<T> softmax(args.log, n, patch.columns);
      T* result = patch.target(out, scratch);
      const T* values = patch.read(in, scratch + n * band);
      dout ? softmax.backward(result, values, patch.read(dout, scratch + 2 * n * band))
           : softmax.forward(result, values);
      patch.write(out, result);
    }
  });
}

}  // namespace

bool CpuBackend::softmax(const SoftmaxArgs& args) {
  with_compute_type(args.in.dtype, [&]<class T>(T) { softmax_as<T>(args); });
  return true;
}

}  // namespace flashgrad::detail::cpu
