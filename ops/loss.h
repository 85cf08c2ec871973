#pragma once

#include "operand.h"

namespace flashgrad {

/// `batchmean` divides the sum by the size of the first dimension. Only `kl_div` has it.
enum class Reduction : unsigned char { mean, sum, none, batchmean };

struct CrossEntropyOptions {
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  Reduction reduction = Reduction::mean;
  /// For logits padded to a width that multiplies faster: the columns from here on take no part.
  std::optional<int64_t> classes;
};

/// For logits [..., classes], and targets that are integers [...] or the classes' probabilities [..., classes]. The
/// classes come last, whatever the rank. 16-bit logits give a float32 loss. With integer targets, if nothing else holds
/// the logits, as when they are a temporary, their gradient takes their memory.
Tensor cross_entropy(Tensor logits, const Tensor& targets, const CrossEntropyOptions& options = {});

/// cross_entropy(linear(x, weight), targets, options), for x [..., in] and weight [classes, in]. It takes `chunk` rows
/// at a time, by default a sixteenth of them and at least 256, so that the logits never exist whole.
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const CrossEntropyOptions& options = {}, int64_t chunk = 0);

Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::mean);
Tensor l1_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::mean);

struct HuberLossOptions {
  Reduction reduction = Reduction::mean;
  double delta = 1;
};

/// Half the squared difference up to `delta`, and beyond it a straight line of that slope.
Tensor huber_loss(const Tensor& input, const Tensor& target, const HuberLossOptions& options = {});

struct KlDivOptions {
  /// The divergence of each row's distribution, averaged, is `batchmean`. The default also divides by the classes.
  Reduction reduction = Reduction::mean;
  bool log_target = false;
};

/// target * (log(target) - input), for an `input` of log-probabilities. A target of 0 adds nothing, if the input
/// is finite there.
Tensor kl_div(const Tensor& input, const Tensor& target, const KlDivOptions& options = {});

/// Logarithms are kept above -100, as in PyTorch.
Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& target, Reduction reduction = Reduction::mean);
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        Reduction reduction = Reduction::mean);

}  // namespace flashgrad
