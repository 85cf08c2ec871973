#pragma once

#include "operand.h"

namespace flashgrad {

/// How a loss is reduced. `batchmean` divides the sum by the size of the first dimension, and only `kl_div` accepts it.
enum class Reduction : unsigned char { mean, sum, none, batchmean };

struct CrossEntropyOptions {
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  Reduction reduction = Reduction::mean;
  /// The true number of classes, for logits that are padded for a faster matmul. Later columns are ignored.
  std::optional<int64_t> classes;
};

/// For logits [..., classes], and targets that are integers [...] or probabilities [..., classes], which get a gradient
/// too. Unlike in PyTorch, the classes are always the last dimension, so permute an image's [batch, classes, height,
/// width] first. 16-bit inputs give a float32 loss, here and in every loss.
///
/// With integer targets, pass the logits as a temporary, as in `cross_entropy(model(x), y)`, and their gradient reuses
/// their memory.
Tensor cross_entropy(Tensor logits, const Tensor& targets, const CrossEntropyOptions& options = {});

/// cross_entropy(linear(x, weight), targets, options), for x [..., in] and weight [classes, in]. It takes `chunk` rows
/// at a time, so the full logits are never in memory. The default is a sixteenth of the rows, but from 256 to 4,096. It
/// has no higher-order gradients.
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const CrossEntropyOptions& options = {}, int64_t chunk = 0);

// In the losses from here on, the input and the target must have the same shape.
Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::mean);
Tensor l1_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::mean);

struct HuberLossOptions {
  Reduction reduction = Reduction::mean;
  double delta = 1;
};

/// Half the squared difference up to `delta`, and beyond it a straight line of that slope.
Tensor huber_loss(const Tensor& input, const Tensor& target, const HuberLossOptions& options = {});

struct KlDivOptions {
  /// Use `batchmean` for the mean divergence of a row. As in PyTorch, the default also divides by the number of
  /// classes.
  Reduction reduction = Reduction::mean;
  bool log_target = false;
};

/// target * (log(target) - input), for an `input` of log-probabilities. Where the input is finite, a target of 0 adds
/// nothing and gets a finite gradient.
Tensor kl_div(const Tensor& input, const Tensor& target, const KlDivOptions& options = {});

/// Logarithms are kept above -100, as in PyTorch. A probability outside [0, 1] throws on the CPU, and gives NaN on a
/// GPU.
Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& target, Reduction reduction = Reduction::mean);
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        Reduction reduction = Reduction::mean);

}  // namespace flashgrad
