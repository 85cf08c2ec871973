// Ops on images [batch, channels, height, width] and on sequences [batch, channels, time]; the batch dimension may be
// left out.
#pragma once

#include "operand.h"

namespace flashgrad {

/// A height and a width, or one number for both.
struct Size2d {
  int64_t height;
  int64_t width;

  Size2d(int64_t both) : height(both), width(both) {}
  Size2d(int64_t rows, int64_t columns) : height(rows), width(columns) {}
};

struct Conv2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d dilation = 1;
  int64_t groups = 1;
};

/// `weight` is [out channels, in channels / groups, height, width].
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const Conv2dOptions& options = {});

struct Conv1dOptions {
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  int64_t groups = 1;   ///< as many as there are channels make it depthwise
  bool causal = false;  ///< pads the start alone, so that no output sees a later input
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

}  // namespace flashgrad
