// Ops on images [batch, channels, height, width] and on sequences [batch, channels, time]; the batch dimension may be
// left out. An image has up to 2^29 pixels.
#pragma once

#include "operand.h"

namespace flashgrad {

/// A height and a width, or one number for both.
struct Size2d {
  int64_t height;
  int64_t width;

  Size2d(int64_t both) : height(both), width(both) {}
  Size2d(int64_t rows, int64_t columns) : height(rows), width(columns) {}
  /// A float is not accepted as a size.
  template <class Float>
  requires std::is_floating_point_v<Float> Size2d(Float)
  = delete;
};

struct Conv2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d dilation = 1;
  int64_t groups = 1;
};

/// `weight` is [out channels, in channels / groups, height, width].
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const Conv2dOptions& options = {});

struct ConvTranspose2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;         ///< cut from each side of the result
  Size2d output_padding = 0;  ///< added below it and to its right; less than the stride or the dilation
  int64_t groups = 1;
  Size2d dilation = 1;
};

/// The gradient of `conv2d` with respect to its input, so a stride upsamples. `weight` is [in channels, out channels /
/// groups, height, width].
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTranspose2dOptions& options = {});

struct Conv1dOptions {
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  int64_t groups = 1;   ///< one for each channel makes it depthwise
  bool causal = false;  ///< pads only the start, so that no output sees a later input
};

/// `weight` is [out channels, in channels / groups, taps].
Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const Conv1dOptions& options = {});

struct Pool2dOptions {
  std::optional<Size2d> stride;  ///< by default, the window's size
  Size2d padding = 0;
};

Tensor max_pool2d(const Tensor& x, Size2d window, const Pool2dOptions& options = {});
/// Padding counts as zeros in the mean.
Tensor avg_pool2d(const Tensor& x, Size2d window, const Pool2dOptions& options = {});
/// Average pooling to an output of this size.
Tensor adaptive_avg_pool2d(const Tensor& x, Size2d size);

/// Factors for a height and a width, or one for both.
struct Scale2d {
  double height;
  double width;

  Scale2d(double both) : height(both), width(both) {}
  Scale2d(double rows, double columns) : height(rows), width(columns) {}
};

enum class Interpolation : unsigned char { nearest, bilinear };

/// Give either `size` or `scale_factor`.
struct InterpolateOptions {
  Size2d size = 0;
  Scale2d scale_factor = 0;  ///< the sizes that it gives are rounded down
  Interpolation mode = Interpolation::nearest;
  bool align_corners = false;  ///< for `bilinear`: the corner pixels' centres stay in place, not the image's edges
};

/// Resizes images. The batch dimension is required here.
Tensor interpolate(const Tensor& x, const InterpolateOptions& options);

}  // namespace flashgrad
