// Between images and a convolution's columns, for the dtypes and builds that oneDNN does not serve.
#include "../backend/backend.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

/// Where one tap's copy of an image's plane lies among the columns.
int64_t copy_offset(const ColumnsArgs& args, int64_t plane, int64_t tap) {
  const int64_t channels = args.images.shape[1];
  return plane / channels * args.columns.strides[0] +
         (plane % channels * args.sliding.taps() + tap) * args.columns.strides[1];
}

/// Calls `visit(position, pixel)` for each of the window's positions at which `tap` lies inside the image.
template <class Visit>
void for_each_position_inside(const ColumnsArgs& args, int64_t tap, Visit visit) {
  const auto [window, stride, padding, dilation] = args.sliding;
  const int64_t height = args.images.shape[2], width = args.images.shape[3], out_width = args.columns.shape[3];
  const int64_t down = tap / window[1] * dilation[0] - padding[0], across = tap % window[1] * dilation[1] - padding[1];
  const int64_t first = across < 0 ? ceil_div(-across, stride[1]) : 0;
  const int64_t end = across < width ? std::min(out_width, ceil_div(width - across, stride[1])) : 0;
  for (int64_t row = 0; row < args.columns.shape[2]; ++row) {
    const int64_t y = row * stride[0] + down;
    if (y < 0 || y >= height) continue;
    for (int64_t i = first; i < end; ++i) visit(row * out_width + i, y * width + across + i * stride[1]);
  }
}

}  // namespace

void CpuBackend::im2col(const ColumnsArgs& args) {
  const int64_t pixels = args.images.shape.sub(2, 4).numel(), positions = args.columns.shape.sub(2, 4).numel();
  const int64_t taps = args.sliding.taps();
  with_floating_type(args.images.dtype, [&]<class T>(T) {
    parallel_for(args.images.shape.sub(0, 2).numel(), taps * positions, [&](int64_t begin, int64_t end) {
      for (int64_t plane = begin; plane < end; ++plane) {
        const T* image = args.images.as<T>() + plane * pixels;
        for (int64_t tap = 0; tap < taps; ++tap) {
          T* copy = args.columns.as<T>() + copy_offset(args, plane, tap);
          std::fill_n(copy, positions, T{});
          for_each_position_inside(args, tap, [=](int64_t position, int64_t pixel) { copy[position] = image[pixel]; });
        }
      }
    });
  });
}

void CpuBackend::col2im(const ColumnsArgs& args) {
  const int64_t pixels = args.images.shape.sub(2, 4).numel(), positions = args.columns.shape.sub(2, 4).numel();
  const int64_t taps = args.sliding.taps();
  with_compute_type(args.images.dtype, [&]<class T>(T) {
    parallel_for(args.images.shape.sub(0, 2).numel(), taps * positions, [&](int64_t begin, int64_t end) {
      Rows<T> images(args.images, pixels);
      std::vector<T> scratch(positions);
      for (int64_t plane = begin; plane < end; ++plane) {
        T* image = images.target(plane);
        std::fill_n(image, pixels, 0);
        for (int64_t tap = 0; tap < taps; ++tap) {
          const T* copy = read_row(args.columns, copy_offset(args, plane, tap), 1, positions, scratch.data());
          for_each_position_inside(args, tap, [=](int64_t position, int64_t pixel) { image[pixel] += copy[position]; });
        }
        images.write(plane, image);
      }
    });
  });
}

}  // namespace flashgrad::detail::cpu
