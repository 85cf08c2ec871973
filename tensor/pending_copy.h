#pragma once

#include "tensor.h"

namespace flashgrad {

namespace detail {
class Download;
}

/// A copy to the CPU of a tensor's values, as the ops so far leave them. Starting it does not wait for a GPU, and
/// `get` waits for nothing that was started later. So the host can read one step's result while the next one runs.
class PendingCopy {
 public:
  explicit PendingCopy(const Tensor& x);

  /// Outside the graph. An index error on a GPU is left for the next synchronisation.
  Tensor get();

 private:
  Tensor values_;
  std::shared_ptr<detail::Download> download_;  ///< null once the values are there
};

}  // namespace flashgrad
