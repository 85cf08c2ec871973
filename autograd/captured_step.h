#pragma once

#include "function.h"

namespace flashgrad {

struct CaptureOptions {
  /// Where the step runs. By default, where its first argument is, or with no arguments, `best_device()`.
  std::optional<Device> device;
  bool enabled = true;  ///< off, every call is a plain call
};

/// A step that runs as one CUDA graph on a GPU, and as a plain call on the CPU.
class CapturedStep {
 public:
  /// `step` takes any number of tensors and returns one.
  template <class Step>
  explicit CapturedStep(Step step, const CaptureOptions& options = {});

  template <class... Arguments>
  Tensor operator()(const Arguments&... arguments);
};

}  // namespace flashgrad
