// A thread takes a band of neighbouring channels through all its passes. Each sample's part of the band is one run of
// memory, and sums go down the samples column by column, so small planes are as fast as large ones.
#include <cmath>

#include "../backend/backend.h"
#include "lanes.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

/// One channel, or as many as fit in `piece` elements.
template <class T>
class Band {
  using L = Lanes<T>;
  using PerChannel = std::vector<double>;

 public:
  Band(const ChannelNormArgs& args, int64_t first, int64_t channels)
      : args_(args), first_(first), channels_(channels) {}

  void forward() {
    // Subtracting one of the channel's own values first avoids cancellation in the variance when the mean is large.
    const T* sample = read_row(args_.x, first_ * positions_, 1, width_, x_);
    spread(mean_, [&](int64_t c) { return statistic(c, 0) = sample[c * positions_]; });
    const PerChannel shifts = sums<1>([](L distance, L) { return std::array{distance}; })[0];
    spread(mean_, [&](int64_t c) { return statistic(c, 0) += static_cast<T>(shifts[c] / count_); });
    const PerChannel squares = sums<1>([](L distance, L) { return std::array{distance * distance}; })[0];
    for (int64_t c = 0; c < channels_; ++c) statistic(c, 1) = static_cast<T>(squares[c] / count_);
    spread(slope_, [&](int64_t c) { return inverse(c) * of_channel(args_.weight, c, 1); });
    spread(offset_, [&](int64_t c) { return of_channel(args_.bias, c, 0); });
    fill();
  }

  /// The formula is that of group_norm.cpp.
  void backward() {
    spread(mean_, [&](int64_t c) { return statistic(c, 0); });
    const auto totals = sums<2>([](L distance, L dout) { return std::array{dout * distance, dout}; });
    T *dweight = args_.dweight.as<T>() + first_, *dbias = args_.dbias.as<T>() + first_;
    for (int64_t c = 0; c < channels_; ++c) {
      dweight[c] = static_cast<T>(totals[0][c] * inverse(c));
      dbias[c] = static_cast<T>(totals[1][c]);
    }
    const auto scale = [&](int64_t c) { return inverse(c) * of_channel(args_.weight, c, 1); };
    spread(dout_scale_, scale);
    spread(slope_, [&](int64_t c) { return -scale(c) * inverse(c) * dweight[c] / count_; });
    spread(offset_, [&](int64_t c) { return -scale(c) * dbias[c] / count_; });
    fill();
  }

 private:
  T& statistic(int64_t c, int which) const { return args_.statistics.as<T>()[2 * (first_ + c) + which]; }
  T inverse(int64_t c) const { return 1 / std::sqrt(statistic(c, 1) + static_cast<T>(args_.eps)); }
  T of_channel(const View& values, int64_t c, T neutral) const { return values ? values.as<T>()[first_ + c] : neutral; }

  /// Gives each column its channel's value.
  template <class Value>
  void spread(T* columns, Value value) const {
    const int64_t each = width_ / channels_;
    for (int64_t c = 0; c < channels_; ++c) std::fill_n(columns + c * each, each, static_cast<T>(value(c)));
  }

  /// Calls `visit(offset, count, x, dout)` for each run. In the forward pass, x stands in for dout.
  template <class Visit>
  void for_runs(Visit visit) {
    for (int64_t sample = 0; sample < args_.x.shape[0]; ++sample) {
      for (int64_t done = 0; done < channels_ * positions_; done += piece) {
        const int64_t offset = (sample * args_.x.shape[1] + first_) * positions_ + done;
        const int64_t count = std::min(piece, channels_ * positions_ - done);
        const T* x = read_row(args_.x, offset, 1, count, x_);
        visit(offset, count, x, args_.dout ? read_row(args_.dout, offset, 1, count, dout_) : x);
      }
    }
  }

  /// Each channel's sums of `terms(x - mean, dout)`. They move to float64 every few runs.
  template <int Count, class Terms>
  std::array<PerChannel, Count> sums(Terms terms) {
    std::array<PerChannel, Count> totals;
    totals.fill(PerChannel(channels_));
    T columns[Count][piece] = {};
    const auto set_aside = [&, each = width_ / channels_] {
      for (int i = 0; i < Count; ++i) {
        for (int64_t c = 0; c < channels_; ++c) {
          const T* own = columns[i] + c * each;
          totals[i][c] += each == 1 ? *own : sum_of<T>(each, [&](auto load) { return load(own); });
        }
        std::fill_n(columns[i], width_, 0);
      }
    };
    int64_t runs = 0;
    for_runs([&](int64_t, int64_t count, const T* x, const T* dout) {
      for_lanes<T>(count, [&](int64_t at, auto n) {
        const auto term = terms(L::load(x + at, n) - L::load(mean_ + at, n), L::load(dout + at, n));
        for (int i = 0; i < Count; ++i) (L::load(columns[i] + at) + term[i]).store(columns[i] + at);
      });
      if (++runs % 64 == 0) set_aside();
    });
    set_aside();
    return totals;
  }

  void fill() {
    for_runs([&](int64_t offset, int64_t count, const T* x, const T* dout) {
      T* out = row_target(args_.out, offset, 1, x_);
      for_lanes<T>(count, [&, is_backward = bool(args_.dout)](int64_t at, auto n) {
        const auto load = [&](const T* row) { return L::load(row + at, n); };
        const L line = (load(x) - load(mean_)) * load(slope_) + load(offset_);
        (is_backward ? line + load(dout) * load(dout_scale_) : line).store(out + at, n);
      });
      write_row(args_.out, offset, 1, count, out);
    });
  }

  const ChannelNormArgs& args_;
  const int64_t first_, channels_, positions_ = args_.x.shape[2];
  const int64_t width_ = std::min(piece, channels_* positions_);
  const double count_ = static_cast<double>(args_.x.shape[0] * positions_);
  alignas(64) T x_[piece], dout_[piece], mean_[piece], slope_[piece], offset_[piece], dout_scale_[piece];
};

}  // namespace

bool CpuBackend::batch_norm(const ChannelNormArgs& args) {
  const int64_t channels = args.x.shape[1], most = std::max<int64_t>(piece / args.x.shape[2], 1);
  with_compute_type(args.x.dtype, [&]<class T>(T) {
    parallel_for(channels, args.x.numel() / channels, [&](int64_t begin, int64_t end) {
      for (int64_t first = begin; first < end; first += most) {
        Band<T> band(args, first, std::min(most, end - first));
        args.dout ? band.backward() : band.forward();
      }
    });
  });
  return true;
}

}  // namespace flashgrad::detail::cpu
