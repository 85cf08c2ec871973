// Max pooling, a plane at a time. oneDNN would first reorder the images, which costs more than the pooling itself.
#include "../backend/backend.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

class MaxPooling {
 public:
  explicit MaxPooling(const MaxPoolArgs& args) : args_(args) {}

  template <class T>
  void forward(int64_t begin, int64_t end) const {
    Rows<T> images(args_.images, height_ * width_), pooled(args_.pooled, outputs_);
    for (int64_t plane = begin; plane < end; ++plane) {
      T* best = pooled.target(plane);
      find_largest(images.read(plane), best, positions_of(plane));
      pooled.write(plane, best);
    }
  }

  template <class T>
  void backward(int64_t begin, int64_t end) const {
    Rows<T> images(args_.images, height_ * width_), pooled(args_.pooled, outputs_);
    for (int64_t plane = begin; plane < end; ++plane) {
      const T* terms = pooled.read(plane);
      const int32_t* positions = positions_of(plane);
      T* image = images.target(plane);
      std::fill_n(image, height_ * width_, 0);
      for (int64_t i = 0; i < outputs_; ++i) image[positions[i]] += terms[i];
      images.write(plane, image);
    }
  }

 private:
  int32_t* positions_of(int64_t plane) const { return args_.positions.as<int32_t>() + plane * outputs_; }

  template <class T>
  [[gnu::flatten, gnu::noinline]] void find_largest(const T* __restrict image, T* __restrict best,
                                                    int32_t* __restrict positions) const {
    std::fill_n(positions, outputs_, -1);
    std::fill_n(best, outputs_, 0);
    for_each_tap([=](int64_t out, int64_t in) {
      const bool wins = (positions[out] < 0) | (!(image[in] <= best[out]) & (best[out] == best[out]));
      positions[out] = wins ? static_cast<int32_t>(in) : positions[out];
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

  const MaxPoolArgs& args_;
  const int64_t height_ = args_.images.shape[1], width_ = args_.images.shape[2], columns_ = args_.pooled.shape[2];
  const int64_t outputs_ = args_.pooled.shape[1] * columns_;
};

}  // namespace

void CpuBackend::max_pool(const MaxPoolArgs& args) {
  const Shape& shape = args.images.shape;
  with_real_type(args.images.dtype, [&]<class T>(T) {
    parallel_for(shape[0], 2 * shape[1] * shape[2],
                 [&](int64_t begin, int64_t end) { MaxPooling(args).forward<T>(begin, end); });
  });
}

void CpuBackend::max_pool_backward(const MaxPoolArgs& args) {
  const Shape& shape = args.images.shape;
  with_real_type(args.images.dtype, [&]<class T>(T) {
    parallel_for(shape[0], shape[1] * shape[2],
                 [&](int64_t begin, int64_t end) { MaxPooling(args).backward<T>(begin, end); });
  });
}

}  // namespace flashgrad::detail::cpu
