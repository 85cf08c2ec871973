// The arguments of the kernels on images, with the conventions of arguments.h. No view is empty.
#pragma once

#include <array>

#include "resampling.h"
#include "view.h"

namespace flashgrad::detail {

/// How a window moves over an image. Each pair is a height and a width.
struct Sliding {
  using Pair = std::array<int64_t, 2>;
  Pair window, stride, padding, dilation;

  int64_t taps() const { return window[0] * window[1]; }
  /// The distance from the window's first tap to its last, both included.
  int64_t span(int axis) const { return (window[axis] - 1) * dilation[axis] + 1; }
};

/// `im2col` copies what each tap of the window sees of `images` [batch, channels, height, width] into `columns` [batch,
/// channels * taps, out height, out width], whose first two strides are free. `col2im` is its transpose: it fills each
/// pixel with the sum of the pixel's copies, in a fixed order. Both views have one floating dtype.
struct ColumnsArgs {
  View images, columns;
  Sliding sliding;
};

/// `max_pool` fills `pooled` [planes, out height, out width] with each window's first maximum, or first NaN, in the
/// floating `images` [planes, height, width], and the int32 `positions` with its place in the plane.
/// `max_pool_backward` fills `images` with the sums of what `pooled` has for each place.
struct MaxPoolArgs {
  View images, pooled, positions;
  Sliding sliding;
};

/// Maps the planes of `in` [planes, height, width] to those of `out`, in one floating dtype.
struct ResampleArgs {
  View out, in;
  std::array<Resampling, 2> axes;  ///< for the height and the width
  bool transposed = false;         ///< goes from the axes' outputs to their inputs, as the gradient does
};

}  // namespace flashgrad::detail
