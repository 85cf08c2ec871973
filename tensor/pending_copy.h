#pragma once

#include "tensor.h"

namespace flashgrad {

namespace detail {
class Download;
}

/// An asynchronous copy of a tensor to the CPU, with the values that the ops so far have produced. Starting it does not
/// wait for the GPU, and `get` does not wait for work that was queued later. So the host can read one step's result
/// while the next step runs.
class PendingCopy {
 public:
  explicit PendingCopy(const Tensor& x);

  /// Waits for the copy and returns it, detached. An index error on the GPU is thrown at the next synchronisation, not
  /// here.
  Tensor get();

 private:
  Tensor values_;
  std::shared_ptr<detail::Download> download_;  ///< null once the values are there
};

}  // namespace flashgrad
