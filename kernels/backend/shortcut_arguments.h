// The arguments of FG_SHORTCUTS, the fast paths that a device may lack, with the conventions of arguments.h. No view is
// empty, and all are contiguous.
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

/// `loss` for the logits x weight^T, of x [rows, in] and weight [width, in]. Its `logits` are only a workspace, and its
/// `gradient` is that same memory, or is left out. Each row of the gradient is still to be multiplied by its element of
/// the wide `factors`.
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
  /// Backward's, wide: the gradients [channels] of the weight and the bias. With groups they are [batch, channels], and
  /// still to be summed over the batch.
  View dweight, dbias;
  int64_t groups = 0;
  double eps = 0;
};

/// The steps of one layer of an LSTM or a GRU, in float32 or float64. A token is a step that lies within its row's
/// length, and the tokens are numbered row by row. With `dgates`, it runs backward.
struct RecurrenceArgs {
  struct Direction {
    View weight, bias;  ///< of the hidden state's term in the gates: [gates * hidden, hidden], and an optional vector
    View gates;         ///< [tokens, gates * hidden]: the input's term, which forward replaces by the gates' values
    /// [tokens, hidden] each, and left out if no backward will follow: the h that a token starts from, and an LSTM's c
    /// or the hidden state's term in a GRU's new gate.
    View h_before, kept;
    View dgates;        ///< the gradient of the input's term
    View dstate_share;  ///< that of the hidden state's term, which differs only in a GRU
  };
  std::vector<Direction> directions;  ///< the second runs from each row's end to its start
  View starts;                        ///< int64 [batch + 1]: each row's first token, and then their number
  View output;                        ///< [batch, time, directions * hidden]; backward reads its gradient here
  /// [directions, batch, hidden], and a GRU has no c. Forward replaces the initial states by the final ones, and
  /// backward replaces the final states' gradients by those of the initial ones.
  View h, c;
};

}  // namespace flashgrad::detail
