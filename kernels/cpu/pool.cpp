// Pooling, a plane at a time. oneDNN would first reorder the images, which costs more than the pooling itself.
#include "../backend/backend.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

class Pooling {
 public:
  explicit Pooling(const PoolArgs& args) : args_(args) {}

  template <class T>
  void run(int64_t begin, int64_t end) const {
    const int64_t size = args_.pooled.shape[1] * columns_;
    Rows<T> images(args_.images, height_ * width_);
    Rows<T> pooled(args_.pooled, size);
    const T share = T(1) / static_cast<T>(args_.sliding.window[0] * args_.sliding.window[1]);
    std::vector<T> best(size);
    for (int64_t plane = begin; plane < end; ++plane) {
      if (args_.kind == PoolArgs::largest_position) {
        find_largest(images.read(plane), best.data(), args_.pooled.as<int64_t>() + plane * size);
      } else if (args_.kind == PoolArgs::mean) {
        const T* image = images.read(plane);
        T* means = pooled.target(plane);
        average(image, share, means);
        pooled.write(plane, means);
      } else {
        const T* means = pooled.read(plane);
        T* image = images.target(plane);
        std::fill_n(image, height_ * width_, 0);
        for_each_tap([=](int64_t out, int64_t in) { image[in] += share * means[out]; });
        images.write(plane, image);
      }
    }
  }

 private:
  template <class T>
  [[gnu::flatten, gnu::noinline]] void average(const T* __restrict image, T share, T* __restrict means) const {
    std::fill_n(means, args_.pooled.shape[1] * columns_, 0);
    for_each_tap([=](int64_t out, int64_t in) { means[out] += share * image[in]; });
  }

  template <class T>
  void find_largest(const T* image, T* best, int64_t* positions) const {
    std::fill_n(positions, args_.pooled.shape[1] * columns_, -1);
    for_each_tap([=](int64_t out, int64_t in) {
      const bool wins = (positions[out] < 0) | (!(image[in] <= best[out]) & (best[out] == best[out]));
      positions[out] = wins ? in : positions[out];
      best[out] = wins ? image[in] : best[out];
    });
  }

  /// Pairs each output with each element of its window, in the window's order. The inner loop runs along a row of
  /// outputs or of the window, whichever is longer.
  template <class Visit>
  void for_each_tap(Visit visit) const {
    const auto [window, stride, padding, dilation] = args_.sliding;
    const int64_t rows = args_.pooled.shape[1], columns = columns_, width = width_, height = height_;
    for (int64_t down = -padding[0]; down < window[0] - padding[0]; ++down) {
      for (int64_t row = 0; row < rows && window[1] > columns; ++row) {
        const int64_t y = row * stride[0] + down;
        for (int64_t column = 0; column < columns && y >= 0 && y < height; ++column) {
          const int64_t left = column * stride[1] - padding[1], end = std::min(left + window[1], width);
          for (int64_t x = std::max<int64_t>(left, 0); x < end; ++x) visit(row * columns + column, y * width + x);
        }
      }
      for (int64_t across = -padding[1]; across < window[1] - padding[1] && window[1] <= columns; ++across) {
        const int64_t step = stride[1];
        const int64_t first = across < 0 ? ceil_div(-across, step) : 0;
        const int64_t end = std::min(columns, ceil_div(width - across, step));
        for (int64_t row = 0; row < rows; ++row) {
          const int64_t y = row * stride[0] + down;
          if (y < 0 || y >= height) continue;
          const int64_t out = row * columns, in = y * width + across;
          for (int64_t i = first; i < end; ++i) visit(out + i, in + i * step);
        }
      }
    }
  }

  const PoolArgs& args_;
  const int64_t height_ = args_.images.shape[1], width_ = args_.images.shape[2], columns_ = args_.pooled.shape[2];
};

}  // namespace

bool CpuBackend::pool(const PoolArgs& args) {
  const Shape& shape = args.images.shape;
  // A float32 sum that takes its terms one at a time drifts when they are many.
  constexpr int64_t most_float32_terms = 64;
  const bool is_long =
      args.kind != PoolArgs::largest_position && args.sliding.window[0] * args.sliding.window[1] > most_float32_terms;
  with_real_type(is_long ? float64 : args.images.dtype, [&]<class T>(T) {
    parallel_for(shape[0], 2 * shape[1] * shape[2],
                 [&](int64_t begin, int64_t end) { Pooling(args).run<T>(begin, end); });
  });
  return true;
}

}  // namespace flashgrad::detail::cpu
