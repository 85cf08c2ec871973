// A CUDA kernel of your own, compiled at run time. docs/custom-ops.md is the guide.
#pragma once

#include <map>

#include "operand.h"

namespace flashgrad {

/// Named integers.
using KernelConstants = std::map<std::string, int64_t>;

struct KernelGrid {
  int64_t blocks = 1;
  int64_t threads = 256;  ///< per block, up to 1,024
};

struct CudaKernelOptions {
  std::string name;
  /// Declarations such as "T x[rows, WIDTH]" for a tensor, which the body sees as a pointer to contiguous elements, or
  /// "float scale" for a number.
  ///
  /// T is one floating type for the whole call, taken from the first tensor that has it. Real is the type to compute
  /// in: double if T is double, and otherwise float. A tensor may also be float, double, bfloat16, float16, int,
  /// int64_t, uint8_t, uint16_t or bool. A number is Real, float, double, int, int64_t or bool.
  ///
  /// A size such as `rows` is an int64_t that may change from call to call. A size in capitals is a compile-time
  /// constant, and each new value compiles again. A size that is named twice must agree.
  std::vector<std::string> inputs;
  /// Tensors, whose sizes come from the inputs or from the call's constants.
  std::vector<std::string> outputs;
  /// What each thread runs. It sees the inputs, the outputs, the sizes and the constants by their names.
  ///
  /// It may use `convert<To>(x)`, `ceil_div`, `infinity<Real>()`, `warp_sum` and `warp_max` (which all 32 lanes must
  /// call), and exp, log, pow, sqrt, sin, cos, tanh, erf and sigmoid of a float or a double. No standard or toolkit
  /// header can be included. On a GPU, anything else that NVRTC knows works too, such as inline PTX.
  ///
  /// The emulator supports threadIdx, blockIdx, blockDim, gridDim, warpSize, __device__, __shared__ with a fixed size,
  /// __syncthreads, __syncwarp, atomicAdd, min, max, the common functions like expf, and __shfl_sync, __shfl_xor_sync
  /// and __shfl_down_sync among all 32 lanes.
  std::string body;
  std::string header{};  ///< functions and types for the body
  /// Returns the 1-D launch grid, given the sizes and the constants.
  std::function<KernelGrid(const KernelConstants&)> grid;
  /// Autotuning: sets of constants that must all give the same results. The first call with each shape times them, and
  /// the fastest is cached on disk for that GPU model. One that the GPU cannot run is skipped, unless it is the first.
  /// Under `set_deterministic(true)`, the first is always used.
  std::vector<KernelConstants> candidates{};
  bool zeroes_outputs = false;  ///< so that the kernel may add to them; otherwise they start uninitialised
};

/// It is cheap to copy, and may be shared among threads.
class CudaKernel {
 public:
  explicit CudaKernel(CudaKernelOptions options);

  /// Returns the outputs, which are new tensors. It has no gradient of its own, so call it within `custom_op`. Wrong
  /// arguments throw before any launch. A compile error throws NVRTC's message, with lines counted from the start of
  /// `body` or `header`.
  Tensors operator()(const std::vector<Operand>& inputs, const KernelConstants& constants = {}) const;
  /// The whole source of each candidate for such a call, whose tensors may be on any device.
  std::vector<std::string> sources(const std::vector<Operand>& inputs, const KernelConstants& constants = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace flashgrad
