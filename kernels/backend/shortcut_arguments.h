// What the kernels of FG_SHORTCUTS take, on the terms of arguments.h. No view is empty, and all are contiguous.
#pragma once

#include "arguments.h"
#include "image_arguments.h"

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

/// x [batch, channels, height, width], weight [out channels, channels / groups, height, width] and `out` are an
/// input, a filter and their convolution. It reads two of them, of one floating dtype, and fills the third.
struct ConvolutionArgs {
  enum Target : unsigned char {
    output,           ///< adding the optional wide `bias`
    input_gradient,   ///< into `x`, from the output's gradient in `out`
    weight_gradient,  ///< into `weight`, which is then wide
  };
  Target target = output;
  View x, weight, out, bias;
  Sliding sliding;
  int64_t groups = 1;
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
