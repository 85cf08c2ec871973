// Max pooling, a plane at a time. oneDNN is fast only in its blocked layouts, and reordering the images would cost more
// than the pooling itself.
#include "../backend/backend.h"
#include "lanes.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

/// Each lane of a vector follows the window that starts at its own column. A stride leaves some of them unused, which
/// is still faster than to gather the others.
template <class T>
class MaxPooling {
  using L = Lanes<T>;
  using Places = typename L::Mask;
  static constexpr T lowest = -std::numeric_limits<T>::infinity();

 public:
  explicit MaxPooling(const MaxPoolArgs& args) : args_(args) {}

  void pool(const T* image, T* pooled, int32_t* positions) {
    const auto [window, stride, padding, dilation] = args_.sliding;
    const int64_t rows = args_.pooled.shape[1], columns = args_.pooled.shape[2], width = width_, pitch = pitch_;
    for (int64_t y = 0; y < height_; ++y) std::copy_n(image + y * width, width, &padded_[y * pitch + padding[1]]);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t start = row * stride[0] - padding[0];
      const int64_t top = std::max<int64_t>(start, 0), bottom = std::min(start + window[0], height_);
      for (int64_t column = 0; column < columns;) {
        const int64_t left = column * stride[1];
        L best = L::broadcast(lowest);
        Places places = Places{} - 1;  // without the lane's offset and with the padding; corrected below
        for (int64_t y = top; y < bottom; ++y) {
          for (int64_t x = left; x < left + window[1]; ++x) {
            const L values = L::load(&padded_[y * pitch + x]);
            const Places wins = ~(values <= best) & (best == best);
            best = select(wins, values, best);
            places = wins ? Places{} + static_cast<int32_t>(y * width + x) : places;
          }
        }
        for (int64_t lane = 0; lane < L::count && column < columns; lane += stride[1], ++column) {
          // If every value is minus infinity, the window's first pixel counts as the maximum.
          const int64_t first = top * width + std::max<int64_t>(left + lane - padding[1], 0);
          *pooled++ = best.v[lane];
          *positions++ = static_cast<int32_t>(places[lane] < 0 ? first : places[lane] + lane - padding[1]);
        }
      }
    }
  }

 private:
  const MaxPoolArgs& args_;
  const int64_t height_ = args_.images.shape[1], width_ = args_.images.shape[2];
  const int64_t pitch_ = width_ + 2 * args_.sliding.padding[1];
  std::vector<T> padded_ = std::vector<T>(height_ * pitch_ + L::count, lowest);
};

}  // namespace

void CpuBackend::max_pool(const MaxPoolArgs& args) {
  const int64_t pixels = args.images.shape.sub(1, 3).numel(), outputs = args.pooled.shape.sub(1, 3).numel();
  with_compute_type(args.images.dtype, [&]<class T>(T) {
    parallel_for(args.images.shape[0], 2 * pixels, [&](int64_t begin, int64_t end) {
      MaxPooling<T> pooling(args);
      Rows<T> images(args.images, pixels), pooled(args.pooled, outputs);
      for (int64_t plane = begin; plane < end; ++plane) {
        T* best = pooled.target(plane);
        pooling.pool(images.read(plane), best, args.positions.as<int32_t>() + plane * outputs);
        pooled.write(plane, best);
      }
    });
  });
}

void CpuBackend::max_pool_backward(const MaxPoolArgs& args) {
  const int64_t pixels = args.images.shape.sub(1, 3).numel(), outputs = args.pooled.shape.sub(1, 3).numel();
  with_compute_type(args.images.dtype, [&]<class T>(T) {
    parallel_for(args.images.shape[0], pixels, [&](int64_t begin, int64_t end) {
      Rows<T> images(args.images, pixels), pooled(args.pooled, outputs);
      for (int64_t plane = begin; plane < end; ++plane) {
        const T* terms = pooled.read(plane);
        const int32_t* positions = args.positions.as<int32_t>() + plane * outputs;
        T* image = images.target(plane);
        std::fill_n(image, pixels, 0);
        for (int64_t i = 0; i < outputs; ++i) image[positions[i]] += terms[i];
        images.write(plane, image);
      }
    });
  });
}

}  // namespace flashgrad::detail::cpu
