// The interface between ops and devices. Kernels fill their outputs and never wait for the device.
#pragma once

#include <cstddef>
#include <memory>

#include "arguments.h"
#include "attention.h"
#include "device.h"

namespace flashgrad::detail {

struct FusedArgs;

/// A device's memory and queue.
class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual DeviceInfo info() = 0;
  /// At least 64-byte aligned and never null; `bytes` is > 0. Released memory may be reused by later kernels at once.
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* memory, size_t bytes) noexcept = 0;
  virtual MemoryStats memory_stats() = 0;
  virtual void reset_peak_memory() = 0;
  virtual void empty_cache() = 0;

  /// The host memory is free for reuse on return.
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  /// Synchronises.
  virtual void download(void* host, const void* device, size_t bytes) = 0;
  virtual void synchronize() = 0;
};

/// A device's kernels. arguments.h and attention.h describe each.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual void map(const MapArgs& args) = 0;
  virtual void reduce(const ReduceArgs& args) = 0;
  virtual void scan(const ScanArgs& args) = 0;
  virtual void sort(const SortArgs& args) = 0;
  virtual void matmul(const MatmulArgs& args) = 0;
  virtual void generate(const GenerateArgs& args) = 0;

  /// items = table[index]
  virtual void gather(const IndexArgs& args) = 0;
  /// table[index] += items, for a wide table; in a fixed order if `deterministic()`.
  virtual void scatter_add(const IndexArgs& args) = 0;
  virtual void gather_rows(const RowsArgs& args) = 0;
  /// For a wide table, always in a fixed order.
  virtual void scatter_add_rows(const RowsArgs& args) = 0;

  /// Contiguous, of one floating dtype.
  virtual void dropout(const View& out, const View& in, const Dropout& dropout) = 0;
  virtual void norm(const NormArgs& args) = 0;
  virtual void norm_backward(const NormBackwardArgs& args) = 0;
  virtual void cross_entropy(const CrossEntropyArgs& args) = 0;
  /// Multiplies contiguous floating `values` by the wide scalar `factor`, without touching them if it is 1.
  virtual void rescale(const View& values, const View& factor) = 0;
  virtual void rotary(const RotaryArgs& args) = 0;

  /// The float64 scalar `out` gets the sum, in a fixed order, over contiguous tensors of any floating dtypes.
  virtual void sum_of_squares(const View& out, const std::vector<View>& tensors) = 0;
  virtual void adamw(const AdamWArgs& args) = 0;

  /// The kernel that would serve these dtypes and sizes. Throws if `args.kernel` names one that cannot.
  virtual AttentionKernel attention_kernel(const AttentionArgs& args) = 0;
  virtual void attention(const AttentionArgs& args) = 0;
  virtual void attention_backward(const AttentionBackwardArgs& args) = 0;
  /// A user's elementwise expression.
  virtual void fused(const FusedArgs& args) = 0;
};

/// Both throw, with the reason, for a GPU that is not available.
Runtime& runtime(Device device);
Backend& backend(Device device);

namespace cpu {
Runtime& runtime();
Backend& backend();
}  // namespace cpu

// Defined in cuda/, or in no_cuda/ for a build without the toolkit.
namespace cuda {
CudaStatus probe();
void select_device(int index);
Runtime& runtime();
Backend& backend();
}  // namespace cuda

/// Memory from a device's allocator, released on destruction.
class Buffer {
 public:
  Buffer(Device device, size_t bytes) : runtime_(runtime(device)), bytes_(std::max<size_t>(bytes, 1)) {}
  ~Buffer() { runtime_.release(data_, bytes_); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  template <class T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  Runtime& runtime_;
  size_t bytes_;
  void* data_ = runtime_.allocate(bytes_);
};

}  // namespace flashgrad::detail
