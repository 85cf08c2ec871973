#pragma once

#include "model.h"

namespace flashgrad::gpt {

/// A text is evaluated in non-overlapping sequences. The fields call them windows, as --eval-windows does.
struct EvaluationOptions {
  /// Evaluates at most this many sequences, evenly spaced. 0 takes all.
  int64_t max_windows = 0;
  /// The most sequences in one forward pass. 0 chooses a number that suits the device.
  int64_t batch = 0;
  DType autocast = float32;
  /// Evaluates only shard `part` of `parts`, so that ranks can split the work.
  int64_t part = 0;
  int64_t parts = 1;
  int64_t context = 0;  ///< the sequence length; 0 for the model's context
};

struct Evaluation {
  double loss = 0;  ///< the mean, in nats per token; 0 if there were no sequences
  int64_t windows = 0;
};

/// How many full, non-overlapping sequences fit in `tokens` tokens. The last needs one more token as its final target.
inline int64_t count_windows(int64_t tokens, int64_t context) { return std::max<int64_t>(tokens - 1, 0) / context; }

/// The loss over the full, non-overlapping sequences of `tokens` [count], of any integer dtype and on any device. The
/// model must be in eval mode.
Evaluation evaluate(const LanguageModel& model, const Tensor& tokens, EvaluationOptions options = {});

}  // namespace flashgrad::gpt
