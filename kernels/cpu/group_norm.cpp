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
    // Measured from one of its own values, a set far from 0 keeps the digits of its spread.
    const T origin = xs_.read(plane(set, 0))[0];
    const auto mean = static_cast<T>(origin + mean_of(set, origin, [](L distance) { return distance; }));
    const auto variance = static_cast<T>(mean_of(set, mean, [](L distance) { return distance * distance; }));
    args_.statistics.as<T>()[2 * set] = mean;
    args_.statistics.as<T>()[2 * set + 1] = variance;
    const T inverse = 1 / std::sqrt(variance + static_cast<T>(args_.eps));
    for (int64_t i = 0; i < planes_; ++i) {
      const int64_t at = plane(set, i);
      const L scale = L::broadcast(inverse * of_channel(args_.weight, at, 1));
      const L shift = L::broadcast(of_channel(args_.bias, at, 0));
      const T* x = xs_.read(at);
      fill(at, [&](auto load) { return (load(x) - L::broadcast(mean)) * scale + shift; });
    }
  }

  /// With n the normalised values and g = dout * weight: dx = (g - mean(g) - n * mean(g * n)) / deviation.
  void backward(int64_t set) {
    const L mean = L::broadcast(args_.statistics.as<T>()[2 * set]);
    const T inverse = 1 / std::sqrt(args_.statistics.as<T>()[2 * set + 1] + static_cast<T>(args_.eps));
    double along_values = 0;
    double along_ones = 0;
    for (int64_t i = 0; i < planes_; ++i) {
      const int64_t at = plane(set, i);
      const T *x = xs_.read(at), *dout = douts_.read(at);
      T* sums = args_.plane_sums.as<T>() + 2 * at;
      sums[0] = inverse * sum_of<T>(positions_, [&](auto load) { return load(dout) * (load(x) - mean); });
      sums[1] = sum_of<T>(positions_, [&](auto load) { return load(dout); });
      along_values += sums[0] * of_channel(args_.weight, at, 1);
      along_ones += sums[1] * of_channel(args_.weight, at, 1);
    }
    const L slope(along_values * inverse * inverse / count_), offset(along_ones * inverse / count_);
    for (int64_t i = 0; i < planes_; ++i) {
      const int64_t at = plane(set, i);
      const T *x = xs_.read(at), *dout = douts_.read(at);
      const L scale = L::broadcast(inverse * of_channel(args_.weight, at, 1));
      fill(at, [&](auto load) { return load(dout) * scale - offset - (load(x) - mean) * slope; });
    }
  }

 private:
  int64_t plane(int64_t set, int64_t i) const { return set * planes_ + i; }
  T of_channel(const View& values, int64_t plane, T neutral) const {
    return values ? values.as<T>()[plane % channels_] : neutral;
  }

  template <class Term>
  double mean_of(int64_t set, T centre, Term term) {
    double total = 0;
    for (int64_t i = 0; i < planes_; ++i) {
      const T* x = xs_.read(plane(set, i));
      total += sum_of<T>(positions_, [&](auto load) { return term(load(x, centre) - L::broadcast(centre)); });
    }
    return total / count_;
  }

  template <class Value>
  void fill(int64_t plane, Value value) {
    T* out = outs_.target(plane);
    for_lanes<T>(positions_, [&](int64_t at, auto n) {
      value([&](const T* row) { return L::load(row + at, n); }).store(out + at, n);
    });
    outs_.write(plane, out);
  }

  const ChannelNormArgs& args_;
  const int64_t channels_ = args_.x.shape[1], positions_ = args_.x.shape[2];
  const int64_t planes_ = channels_ / args_.groups;
  const double count_ = static_cast<double>(planes_ * positions_);
  Rows<T> xs_{args_.x, positions_}, douts_{args_.dout, positions_}, outs_{args_.out, positions_};
};

}  // namespace

bool CpuBackend::group_norm(const ChannelNormArgs& args) {
  const int64_t sets = args.statistics.shape[0];
  with_real_type(args.x.dtype, [&]<class T>(T) {
    parallel_for(sets, args.x.numel() / sets, [&](int64_t begin, int64_t end) {
      GroupNorm<T> norm(args);
      for (int64_t set = begin; set < end; ++set) args.dout ? norm.backward(set) : norm.forward(set);
    });
  });
  return true;
}

}  // namespace flashgrad::detail::cpu
