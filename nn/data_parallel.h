#pragma once

#include "../autograd/function.h"
#include "distributed.h"

namespace flashgrad::nn {

struct DataParallelOptions {
  /// Gradients travel in buckets of about this size, each as soon as backward has filled it.
  int64_t bucket_bytes = int64_t{25} << 20;
};

/// Keeps one copy of a model on each rank in step. In a job of one it does nothing but call `backward`.
class DataParallel {
 public:
  /// Gives every rank the values of rank 0's parameters. It also changes the seed of the default generator on the other
  /// ranks, so that each draws its own dropout masks: restore that generator's state first, and draw what the ranks
  /// must agree on, such as the global batch, from a Generator of your own.
  explicit DataParallel(const Tensors& parameters, const DataParallelOptions& options = {});
  ~DataParallel();
  DataParallel(DataParallel&&) noexcept;
  DataParallel& operator=(DataParallel&&) noexcept;

  /// `backward(loss)`, which leaves every `grad()` averaged over the ranks. To accumulate, use the plain `backward` for
  /// all but the last pass. A parameter that a rank did not use counts as having a zero gradient there.
  void backward(const Tensor& loss);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace flashgrad::nn
