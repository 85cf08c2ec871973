#pragma once

#include "../autograd/function.h"
#include "distributed.h"

namespace flashgrad::nn {

struct DataParallelOptions {
  /// Gradients are all-reduced in buckets of about this size, last parameter first, each as soon as backward has filled
  /// it. Buckets are copies, so they take as much memory again as the gradients.
  int64_t bucket_bytes = int64_t{25} << 20;
};

/// Distributed data parallelism: keeps each rank's copy of a model in sync by averaging the gradients. With one rank it
/// only calls `backward`. Buffers, such as BatchNorm's statistics, are not exchanged: `broadcast` or `all_reduce` them
/// yourself. All ranks must checkpoint the same layers.
class DataParallel {
 public:
  /// Gives every rank the values of rank 0's parameters. It also changes the seed of the default generator on the other
  /// ranks, so that each draws its own dropout masks: restore that generator's state first, and draw what the ranks
  /// must agree on, such as the global batch, from a Generator of your own.
  explicit DataParallel(const Tensors& parameters, const DataParallelOptions& options = {});
  ~DataParallel();
  DataParallel(DataParallel&&) noexcept;
  DataParallel& operator=(DataParallel&&) noexcept;

  /// Runs `backward(loss)`, and averages every `grad()` over the ranks. Use the mean loss of the rank's share: equal
  /// shares then give the gradient of the global mean. To accumulate gradients, use the plain `backward` for all but
  /// the last micro-batch. A parameter that a rank did not use counts as having a zero gradient there, so every
  /// parameter that is not frozen ends with a gradient.
  void backward(const Tensor& loss);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace flashgrad::nn
