#include "sliding.h"

#include "../kernels/check.h"

namespace flashgrad::detail {
namespace {

/// Small enough that a size plus the padding on both sides fits an int.
constexpr int64_t most_pixels = int64_t{1} << 29;

bool lies_between(Size2d size, int64_t least, int64_t most) {
  return std::min(size.height, size.width) >= least && std::max(size.height, size.width) <= most;
}

}  // namespace

void check_image_size(const char* op, const Shape& shape) {
  const Size2d size = {shape[shape.size() - 2], shape.back()};
  check(lies_between(size, 0, most_pixels) && size.height * size.width <= most_pixels,
        "{}: an image may have up to 2^29 pixels, not {}", op, as_shape(size));
}

Sliding checked_sliding(const char* op, Size2d window, Size2d stride, Size2d padding, Size2d dilation) {
  check(lies_between(window, 1, most_pixels) && lies_between(stride, 1, most_pixels) &&
            lies_between(dilation, 1, most_pixels) && lies_between(padding, 0, most_pixels),
        "{}: the window {}, stride {} and dilation {} must be from 1 to 2^29, and the padding {} from 0 to 2^29", op,
        as_shape(window), as_shape(stride), as_shape(dilation), as_shape(padding));
  return {{window.height, window.width},
          {stride.height, stride.width},
          {padding.height, padding.width},
          {dilation.height, dilation.width}};
}

Shape sliding_output_shape(const char* op, Shape shape, const Sliding& s) {
  check_image_size(op, shape);
  const int height = shape.size() - 2;
  const auto slack = [&](int axis) { return shape[height + axis] + 2 * s.padding[axis] - s.span(axis); };
  check(slack(0) >= 0 && slack(1) >= 0, "{}: a window that spans {} does not fit {} with padding {}", op,
        Shape{s.span(0), s.span(1)}, shape, Shape{s.padding[0], s.padding[1]});
  for (const int axis : {0, 1}) shape[height + axis] = slack(axis) / s.stride[axis] + 1;
  check_image_size(op, shape);
  return shape;
}

}  // namespace flashgrad::detail
