#pragma once

#include "model.h"

namespace flashgrad::gpt {

struct EvaluationOptions {
  /// Of more windows than this, that many are taken, evenly spread. 0 takes all.
  int64_t max_windows = 0;
  /// The most windows in one forward pass. 0 leaves it to the device.
  int64_t batch = 0;
  DType autocast = float32;
  /// Takes only this share of the windows, so that processes can split the work.
  int64_t part = 0;
  int64_t parts = 1;
  int64_t context = 0;  ///< the windows' length, if it is to be less than the model's context
};

struct Evaluation {
  double loss = 0;  ///< the mean, in nats a token; 0 if there were no windows
  int64_t windows = 0;
};

/// How many full windows, side by side, `tokens` tokens hold. A window needs one more token as its last target.
inline int64_t count_windows(int64_t tokens, int64_t context) { return std::max<int64_t>(tokens - 1, 0) / context; }

/// The loss over the full, non-overlapping windows of `tokens` [count], of any integer dtype and on any device. The
/// model must be in eval mode.
Evaluation evaluate(const LanguageModel& model, const Tensor& tokens, EvaluationOptions options = {});

}  // namespace flashgrad::gpt
