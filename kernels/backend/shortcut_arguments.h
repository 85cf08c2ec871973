// What the kernels of FG_SHORTCUTS take, on the terms of arguments.h. No view is empty, and all are contiguous.
#pragma once

#include <array>

#include "arguments.h"

namespace flashgrad::detail {

/// out = softmax(in), or its logarithm, along the middle of [outer, n, inner], in one floating dtype. With `dout`, `in`
/// is that result instead, and `out` gets the gradient of its input.
struct SoftmaxArgs {
  View out, in, dout;
  bool log = false;
};

/// `loss` for the logits x weight^T, of x [rows, in] and weight [width, in]. Its `logits` are only room to work in, and
/// its `gradient` is that same memory, or is left out. Each row of the gradient is still to be multiplied by its
/// element of the wide `factors`.
struct LinearCrossEntropyArgs {
  CrossEntropyArgs loss;
  View x, weight, factors;
};

/// How a window moves over an image. Each pair is a height and a width.
struct Sliding {
  using Pair = std::array<int64_t, 2>;
  Pair window, stride, padding, dilation;
};

/// x [batch, channels, height, width] and weight [out channels, channels / groups, height, width] share a floating
/// dtype. It fills `out`, adding the optional wide `bias`. Given `dout` instead, it fills whichever of `dx` and the
/// wide `dweight` are there.
struct ConvolutionArgs {
  View x, weight, bias, out;
  View dout, dx, dweight;
  Sliding sliding;
  int64_t groups = 1;
};

/// Between floating `images` [planes, height, width] and `pooled` [planes, out height, out width].
struct PoolArgs {
  enum Kind : unsigned char {
    largest_position,  ///< int64 `pooled` gets the place in its plane of each window's first maximum, or first NaN
    mean,
    spread,  ///< the mean's gradient: `images` is written, from `pooled`
  };
  Kind kind = mean;
  View images, pooled;
  Sliding sliding;
};

/// Normalises x [batch, channels, positions]: each channel over the batch if `groups` is 0, and otherwise each of a
/// sample's groups of channels. With `dout`, `out` gets x's gradient instead.
struct ChannelNormArgs {
  View out, x, dout;
  View weight, bias;  ///< optional, [channels], wide
  /// [sets, 2], wide: the mean and the biased variance of each channel, or of each sample's group. Backward reads them.
  View statistics;
  /// Backward's [batch, channels, 2], wide: the terms of the weight's and the bias's gradients. Without groups they are
  /// summed, into a batch of 1.
  View plane_sums;
  int64_t groups = 0;
  double eps = 0;
};

}  // namespace flashgrad::detail
