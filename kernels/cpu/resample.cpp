// Interpolation and average pooling, one axis after the other. Only the vertical pass works on whole vectors, so the
// horizontal pass runs first or last, whichever gives it fewer rows.
#include "../backend/backend.h"
#include "lanes.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

/// Elements that go through both passes together, and so stay in the first-level cache.
constexpr int64_t resampled_at_once = 2048;

/// One axis as a sparse matrix: each target is a weighted sum of a run of sources.
template <class T>
class AxisMatrix {
  using L = Lanes<T>;

 public:
  AxisMatrix(const Resampling& axis, bool transposed)
      : sources_(transposed ? axis.outputs : axis.inputs), runs_(transposed ? axis.inputs : axis.outputs) {
    std::vector<Taps<T>> taps(axis.outputs);
    for (int output = 0; output < axis.outputs; ++output) taps[output] = axis.taps<T>(output);
    weights_.reserve(2 * std::max(axis.inputs, axis.outputs));
    for (int target = 0; target < targets(); ++target) {
      const IndexRun run = runs_[target] = transposed ? axis.readers(target) : taps[target].run;
      for (int source = run.first; source < run.end; ++source) {
        weights_.push_back(transposed ? taps[source].weight_of(target) : taps[target].weight_of(source));
      }
    }
  }

  int64_t sources() const { return sources_; }
  int64_t targets() const { return std::ssize(runs_); }

  /// From [planes, sources, width] to [planes, targets, width].
  void down(T* out, const T* in, int64_t planes, int64_t width) const {
    for (int64_t plane = 0; plane < planes; ++plane, in += sources_ * width) {
      const T* weights = weights_.data();
      for (const IndexRun run : runs_) {
        const T* first = in + run.first * width;
        const int count = run.end - run.first;
        for_lanes<T>(width, [=](int64_t at, auto n) {
          L sum = L::broadcast(0);
          for (int i = 0; i < count; ++i) sum = sum + L::broadcast(weights[i]) * L::load(first + i * width + at, n);
          sum.store(out + at, n);
        });
        weights += count;
        out += width;
      }
    }
  }

  /// From [rows, sources] to [rows, targets]. The inner loop goes over a band of rows, which share their weights.
  void across(T* out, const T* in, int64_t rows) const {
    const int64_t band = std::max<int64_t>(resampled_at_once / std::max(sources_, targets()), 4);
    for (int64_t top = 0; top < rows; top += band) {
      const T* weights = weights_.data();
      T* target = out + top * targets();
      for (const IndexRun run : runs_) {
        const auto fill = [&](auto count) {
          fill_column(target, in + top * sources_ + run.first, std::min(band, rows - top), weights, count);
        };
        const int count = run.end - run.first;
        if (count == 1) {
          fill(std::integral_constant<int, 1>());
        } else if (count == 3) {
          fill(std::integral_constant<int, 3>());
        } else if (!with_narrow_width(count, fill)) {
          fill(count);
        }
        weights += count;
        ++target;
      }
    }
  }

 private:
  template <class Count>
  void fill_column(T* __restrict out, const T* in, int64_t rows, const T* weights, Count count) const {
    const int64_t in_pitch = sources_, out_pitch = targets();
    for (int64_t row = 0; row < rows; ++row) {
      T sum = 0;
      for (int i = 0; i < count; ++i) sum += weights[i] * in[row * in_pitch + i];
      out[row * out_pitch] = sum;
    }
  }

  int64_t sources_;
  std::vector<IndexRun> runs_;
  std::vector<T> weights_;  ///< of all runs, one after another
};

template <class T>
void resample_planes(const ResampleArgs& args) {
  const AxisMatrix<T> vertical(args.axes[0], args.transposed), horizontal(args.axes[1], args.transposed);
  const int64_t in_size = vertical.sources() * horizontal.sources(),
                out_size = vertical.targets() * horizontal.targets();
  const bool down_first = vertical.targets() < vertical.sources();
  const int64_t between_size =
      down_first ? vertical.targets() * horizontal.sources() : vertical.sources() * horizontal.targets();
  const int64_t most = std::clamp<int64_t>(resampled_at_once / std::max(in_size, out_size), 1, args.in.shape[0]);
  const bool converts = element_size(args.in.dtype) != sizeof(T);
  parallel_for(args.in.shape[0], std::max(in_size, out_size), [&](int64_t begin, int64_t end) {
    std::vector<T> between(most * between_size), inputs(converts ? most * in_size : 0),
        outputs(converts ? most * out_size : 0);
    for (int64_t first = begin; first < end; first += most) {
      const int64_t planes = std::min(most, end - first);
      const T* in = read_row(args.in, first * in_size, 1, planes * in_size, inputs.data());
      T* out = row_target(args.out, first * out_size, 1, outputs.data());
      if (down_first) {
        vertical.down(between.data(), in, planes, horizontal.sources());
        horizontal.across(out, between.data(), planes * vertical.targets());
      } else {
        horizontal.across(between.data(), in, planes * vertical.sources());
        vertical.down(out, between.data(), planes, horizontal.targets());
      }
      write_row(args.out, first * out_size, 1, planes * out_size, out);
    }
  });
}

}  // namespace

void CpuBackend::resample(const ResampleArgs& args) {
  // A float32 sum that takes its terms one at a time drifts when they are many.
  const auto is_long = [](const Resampling& axis) {
    constexpr int64_t most_float32_terms = 64;
    return std::max({axis.window, axis.inputs / axis.outputs, axis.outputs / axis.inputs}) > most_float32_terms;
  };
  with_compute_type(std::ranges::any_of(args.axes, is_long) ? float64 : args.in.dtype,
                    [&]<class T>(T) { resample_planes<T>(args); });
}

}  // namespace flashgrad::detail::cpu
