#pragma once

#include "operand.h"

namespace flashgrad {

enum class Reduction : unsigned char { mean, sum, none };

struct CrossEntropyOptions {
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  Reduction reduction = Reduction::mean;
  /// For logits padded to a width that multiplies faster: the columns from here on take no part.
  std::optional<int64_t> classes;
};

/// For logits [..., classes] and integer targets [...]. The classes come last, whatever the rank. 16-bit logits give
/// a float32 loss. If nothing else holds the logits, as when they are a temporary, their gradient takes their memory.
Tensor cross_entropy(Tensor logits, const Tensor& targets, const CrossEntropyOptions& options = {});

/// cross_entropy(linear(x, weight), targets, options), for x [..., in] and weight [classes, in]. It takes `chunk` rows
/// at a time, by default a sixteenth of them and at least 256, so that the logits never exist whole.
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const CrossEntropyOptions& options = {}, int64_t chunk = 0);

Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::mean);
Tensor l1_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::mean);
/// Logarithms are kept above -100, as in PyTorch.
Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& target, Reduction reduction = Reduction::mean);
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        Reduction reduction = Reduction::mean);

}  // namespace flashgrad
