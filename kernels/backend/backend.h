// The interface between ops and devices. An op validates, broadcasts and allocates; a kernel only fills its outputs,
// and never waits for the device. So on a GPU a bad index is clamped and flagged, and thrown at the next
// synchronisation.
#pragma once

#include "../runtime/runtime.h"
#include "arguments.h"
#include "decoding_arguments.h"
#include "shortcut_arguments.h"

/// Every kernel that a device provides, with its arguments, whose comments say what it does.
#define FG_KERNELS(X)                                       \
  X(map, MapArgs)                                           \
  X(reduce, ReduceArgs)                                     \
  X(scan, ScanArgs)                                         \
  X(sort, SortArgs)                                         \
  X(gather, IndexArgs)                                      \
  X(scatter, IndexArgs)                                     \
  X(gather_rows, RowsArgs)                                  \
  X(scatter_add_rows, RowsArgs)                             \
  X(matmul, MatmulArgs)                                     \
  X(im2col, ColumnsArgs)                                    \
  X(col2im, ColumnsArgs)                                    \
  X(max_pool, MaxPoolArgs)                                  \
  X(max_pool_backward, MaxPoolArgs)                         \
  X(resample, ResampleArgs)                                 \
  X(generate, GenerateArgs)                                 \
  X(dropout, DropoutArgs)                                   \
  X(norm, NormArgs)                                         \
  X(norm_backward, NormBackwardArgs)                        \
  X(cross_entropy, CrossEntropyArgs)                        \
  X(rescale, RescaleArgs)                                   \
  X(rotary, RotaryArgs)                                     \
  X(sum_of_squares, SumOfSquaresArgs)                       \
  X(adamw, AdamWArgs)                                       \
  X(muon, MuonArgs)                                         \
  X(attention, AttentionArgs)                               \
  X(attention_backward, AttentionBackwardArgs)              \
  X(cached_attention, CachedAttentionArgs)                  \
  X(sample, SampleArgs)                                     \
  X(linear_attention, LinearAttentionArgs)                  \
  X(linear_attention_backward, LinearAttentionBackwardArgs) \
  X(fused, FusedArgs)                                       \
  X(source_kernel, SourceKernelArgs)

/// Fast paths that a device may lack, wholly or for some arguments. It then returns false, and the op is composed of
/// plain ops instead.
#define FG_COMMON_SHORTCUTS(X) X(batch_norm, ChannelNormArgs) X(group_norm, ChannelNormArgs) X(swiglu, SwigluArgs)
#define FG_CPU_SHORTCUTS(X) X(softmax, SoftmaxArgs) X(convolution, ConvolutionArgs) X(recurrence, RecurrenceArgs)
#define FG_CUDA_SHORTCUTS(X) X(linear_cross_entropy, LinearCrossEntropyArgs)
#define FG_SHORTCUTS(X) FG_COMMON_SHORTCUTS(X) FG_CPU_SHORTCUTS(X) FG_CUDA_SHORTCUTS(X)

namespace flashgrad::detail {

struct FusedArgs;

class Backend {
 public:
  virtual ~Backend() = default;

#define FG_ROW(kernel, Args) virtual void kernel(const Args& args) = 0;
  FG_KERNELS(FG_ROW)
#undef FG_ROW
#define FG_ROW(kernel, Args) \
  virtual bool kernel(const Args& /*args*/) { return false; }
  FG_SHORTCUTS(FG_ROW)
#undef FG_ROW
  /// The kernel that would serve these dtypes and sizes. Throws if `args.kernel` names one that cannot.
  virtual AttentionKernel attention_kernel(const AttentionArgs& args) = 0;
  /// The size of `args.kept` for these dtypes and sizes.
  virtual int64_t linear_attention_kept_bytes(const LinearAttentionArgs& args) = 0;

  /// False where `fused` needs a compiler that is not installed.
  virtual bool can_fuse() = 0;

  /// `map` with no formula: it converts between any dtypes and strides.
  void copy(const View& to, const View& from) { map({.compute = wide(from.dtype), .out = to, .inputs = {from}}); }
};

// cpu/ and cuda/ define these, each family of kernels in a file of its own.
#define FG_ROW(kernel, Args) void kernel(const Args& args) override;
#define FG_SHORTCUT_ROW(kernel, Args) bool kernel(const Args& args) override;
namespace cpu {
struct CpuBackend final : Backend {
  FG_KERNELS(FG_ROW)
  FG_COMMON_SHORTCUTS(FG_SHORTCUT_ROW)
  FG_CPU_SHORTCUTS(FG_SHORTCUT_ROW)
  AttentionKernel attention_kernel(const AttentionArgs& args) override;
  int64_t linear_attention_kept_bytes(const LinearAttentionArgs& args) override;
  bool can_fuse() override;
};
Backend& backend();
}  // namespace cpu

namespace cuda {
struct CudaBackend final : Backend {
  FG_KERNELS(FG_ROW)
  FG_COMMON_SHORTCUTS(FG_SHORTCUT_ROW)
  FG_CUDA_SHORTCUTS(FG_SHORTCUT_ROW)
  AttentionKernel attention_kernel(const AttentionArgs& args) override;
  int64_t linear_attention_kept_bytes(const LinearAttentionArgs& args) override;
  bool can_fuse() override;
};
Backend& backend();
}  // namespace cuda
#undef FG_ROW
#undef FG_SHORTCUT_ROW

/// Throws, with the reason, for a GPU that is not available.
Backend& backend(Device device);

}  // namespace flashgrad::detail
