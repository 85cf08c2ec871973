// A CUDA kernel of your own, compiled at run time. docs/own-kernels.md is the guide.
#pragma once

#include <map>

#include "operand.h"

namespace flashgrad {

/// Whole numbers by name.
using KernelConstants = std::map<std::string, int64_t>;

struct KernelGrid {
  int64_t blocks = 1;
  int64_t threads = 256;  ///< in each
};

struct CudaKernelOptions {
  std::string name;
  /// Declarations such as "T x[rows, WIDTH]" for a tensor, or "float scale" for a number. T is one floating type for
  /// the whole call, and Real is the type that it is computed in. A size in capitals is a constant of the compiled
  /// code.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  /// What each thread runs. It sees the inputs, the outputs, the sizes and the constants by their names.
  std::string body;
  std::string header{};  ///< functions and types for the body
  /// Gets the sizes and the constants.
  std::function<KernelGrid(const KernelConstants&)> grid;
  /// Sets of constants that give the same results. They are timed once for each shape, and the fastest is remembered.
  std::vector<KernelConstants> candidates{};
  bool zeroes_outputs = false;  ///< before the kernel runs, so that it may add to them
};

/// It is cheap to copy, and may be shared among threads.
class CudaKernel {
 public:
  explicit CudaKernel(CudaKernelOptions options);

  /// Returns the outputs, which are new tensors. It has no gradient of its own, so call it within `custom_op`.
  Tensors operator()(const std::vector<Operand>& inputs, const KernelConstants& constants = {}) const;
  /// The whole source of each candidate for such a call, whose tensors may be on any device.
  std::vector<std::string> sources(const std::vector<Operand>& inputs, const KernelConstants& constants = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace flashgrad
