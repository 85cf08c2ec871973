// A device's memory and queue.
#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "../backend/view.h"
#include "allocator.h"

namespace flashgrad::detail {

class Runtime : public Allocator {
 public:
  using Allocator::Allocator;

  virtual DeviceInfo info() = 0;
  /// The host memory is free for reuse on return.
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  /// Synchronises.
  virtual void download(void* host, const void* device, size_t bytes) = 0;
  virtual void synchronize() = 0;
};

/// Throws, with the reason, for a GPU that is not available.
Runtime& runtime(Device device);

/// A copy from a GPU that has been queued.
class Download {
 public:
  virtual ~Download() = default;
  /// Waits for it, and for no later work, and then writes the bytes to `host`.
  virtual void finish(void* host) = 0;
};

namespace cpu {
Runtime& runtime();
/// See cpu/spinning_pool.h.
void with_spinning_pool(const std::function<void()>& step);
}  // namespace cpu
// Defined in cuda/, or in no_cuda/ for a build without the toolkit.
namespace cuda {
CudaStatus probe();
void select_device(int index);
Runtime& runtime();
std::unique_ptr<Download> start_download(const void* device, size_t bytes);
}  // namespace cuda

/// Memory from a device's allocator, released on destruction. Kernels that were started until then may still use it.
class Buffer {
 public:
  Buffer(Device device, size_t bytes) : runtime_(runtime(device)), data_(runtime_.allocate(bytes)) {}
  Buffer(Buffer&& other) noexcept : runtime_(other.runtime_), data_(std::exchange(other.data_, nullptr)) {}
  ~Buffer() {
    if (data_ != nullptr) runtime_.release(data_);
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  template <class T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  Runtime& runtime_;
  void* data_;
};

/// A contiguous array that kernels pass among themselves.
struct Scratch {
  Scratch(Device device, const Shape& shape, DType dtype)
      : buffer(device, shape.numel() * element_size(dtype)), view(reshaped({buffer.data(), dtype}, shape)) {}

  Buffer buffer;
  View view;
};

}  // namespace flashgrad::detail
