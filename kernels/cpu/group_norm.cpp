// A thread takes a whole group of planes through all its passes, while they are in cache.
#include <cmath>

#include "../backend/backend.h"
#include "lanes.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

template <class T>
class GroupNorm {
  using L = Lanes<T>;

 public:
  explicit GroupNorm(const ChannelNormArgs& args) : args_(args) {}

  void forward(int64_t set) {
    const T* x = xs_.read(set);
    // Subtracting one of the group's own values first avoids cancellation in the variance when the mean is large.
    const T mean = x[0] + mean_of(x, x[0], [](L distance) { return distance; });
    const T variance = mean_of(x, mean, [](L distance) { return distance * distance; });
    args_.statistics.as<T>()[2 * set] = mean;
    args_.statistics.as<T>()[2 * set + 1] = variance;
    const T inverse = 1 / std::sqrt(variance + static_cast<T>(args_.eps));
    const int64_t first = first_channel(set);
    T* out = outs_.target(set);
    for (int64_t i = 0; i < planes_; ++i) {
      const L scale = L::broadcast(inverse * of_channel(args_.weight, first + i, 1));
      const L shift = L::broadcast(of_channel(args_.bias, first + i, 0));
      fill(out, i, [=](auto load) { return (load(x) - L::broadcast(mean)) * scale + shift; });
    }
    outs_.write(set, out);
  }

  /// With n the normalised values and g = dout * weight: dx = (g - mean(g) - n * mean(g * n)) / deviation.
  void backward(int64_t set) {
    const T *x = xs_.read(set), *dout = douts_.read(set);
    const L mean = L::broadcast(args_.statistics.as<T>()[2 * set]);
    const T inverse = 1 / std::sqrt(args_.statistics.as<T>()[2 * set + 1] + static_cast<T>(args_.eps));
    const int64_t first = first_channel(set);
    T *dweight = args_.dweight.as<T>() + set * planes_, *dbias = args_.dbias.as<T>() + set * planes_;
    double along_values = 0;
    double along_ones = 0;
    for (int64_t i = 0; i < planes_; ++i) {
      const T *values = x + i * positions_, *slopes = dout + i * positions_;
      dweight[i] = inverse * sum_of<T>(positions_, [&](auto load) { return load(slopes) * (load(values) - mean); });
      dbias[i] = sum_of<T>(positions_, [&](auto load) { return load(slopes); });
      along_values += dweight[i] * of_channel(args_.weight, first + i, 1);
      along_ones += dbias[i] * of_channel(args_.weight, first + i, 1);
    }
    const double share = inverse / static_cast<double>(size_);
    const L slope(along_values * inverse * share), offset(along_ones * share);
    T* out = outs_.target(set);
    for (int64_t i = 0; i < planes_; ++i) {
      const L scale = L::broadcast(inverse * of_channel(args_.weight, first + i, 1));
      fill(out, i, [=](auto load) { return load(dout) * scale - offset - (load(x) - mean) * slope; });
    }
    outs_.write(set, out);
  }

 private:
  int64_t first_channel(int64_t set) const { return set % args_.groups * planes_; }
  static T of_channel(const View& values, int64_t channel, T neutral) {
    return values ? values.as<T>()[channel] : neutral;
  }

  template <class Term>
  T mean_of(const T* x, T centre, Term term) const {
    return sum_of<T>(size_, [&](auto load) { return term(load(x, centre) - L::broadcast(centre)); }) /
           static_cast<T>(size_);
  }

  /// Fills one plane of a group. `value` gets a function that loads the matching elements of any other group.
  template <class Value>
  void fill(T* out, int64_t plane, Value value) const {
    for_lanes<T>(positions_, [=, start = plane * positions_](int64_t at, auto n) {
      value([&](const T* set) { return L::load(set + start + at, n); }).store(out + start + at, n);
    });
  }

  const ChannelNormArgs& args_;
  const int64_t positions_ = args_.x.shape[2], planes_ = args_.x.shape[1] / args_.groups, size_ = planes_ * positions_;
  Rows<T> xs_{args_.x, size_}, douts_{args_.dout, size_}, outs_{args_.out, size_};
};

}  // namespace

bool CpuBackend::group_norm(const ChannelNormArgs& args) {
  const int64_t sets = args.statistics.shape[0];
  with_compute_type(args.x.dtype, [&]<class T>(T) {
    parallel_for(sets, args.x.numel() / sets, [&](int64_t begin, int64_t end) {
      GroupNorm<T> norm(args);
      for (int64_t set = begin; set < end; ++set) args.dout ? norm.backward(set) : norm.forward(set);
    });
  });
  return true;
}

}  // namespace flashgrad::detail::cpu
