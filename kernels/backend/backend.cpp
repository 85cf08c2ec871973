#include "backend.h"

#include <atomic>

#include "../check.h"
#include "../fusion/queue.h"
#include "../runtime/capture.h"
#include "../runtime/stopwatch.h"
#include "../runtime/subnormals.h"

namespace flashgrad {
namespace {

std::atomic<bool> deterministic_mode = false;

void check_cuda_available() {
  detail::check(cuda_available(), "the cuda device is not available: {}", cuda_status().reason);
}

/// Wraps the CPU's kernels: they keep subnormals whatever floating-point mode the program has chosen, and a failed
/// allocation of workspace becomes OutOfMemory.
struct GuardedCpu final : detail::Backend {
#define FG_ROW(kernel, Args)                                                        \
  auto kernel(const detail::Args& args)->decltype(Backend::kernel(args)) override { \
    const detail::KeepSubnormals exact;                                             \
    try {                                                                           \
      return detail::cpu::backend().kernel(args);                                   \
    } catch (const std::bad_alloc&) {                                               \
      throw OutOfMemory("out of memory on the cpu, for the workspace of " #kernel); \
    }                                                                               \
  }
  FG_KERNELS(FG_ROW)
  FG_SHORTCUTS(FG_ROW)
#undef FG_ROW
  AttentionKernel attention_kernel(const detail::AttentionArgs& args) override {
    return detail::cpu::backend().attention_kernel(args);
  }
  int64_t linear_attention_kept_bytes(const detail::LinearAttentionArgs& args) override {
    return detail::cpu::backend().linear_attention_kept_bytes(args);
  }
  bool can_fuse() override { return detail::cpu::backend().can_fuse(); }
};

}  // namespace

detail::Runtime& detail::runtime(Device device) {
  if (device == Device::cpu) return cpu::runtime();
  check_cuda_available();
  return cuda::runtime();
}

detail::Backend& detail::backend(Device device) {
  if (device == Device::cpu) {
    check_not_capturing("an op on CPU tensors");
    static GuardedCpu guarded;
    return profiled(device, guarded);
  }
  check_cuda_available();
  return profiled(device, cuda::backend());
}

const CudaStatus& cuda_status() {
  static const CudaStatus status = detail::cuda::probe();
  return status;
}

void set_cuda_device(int index) {
  check_cuda_available();
  const int count = cuda_status().device_count;
  detail::check(index >= 0 && index < count, "set_cuda_device: there is no GPU {} among {}", index, count);
  detail::cuda::select_device(index);
}

DeviceInfo device_info(Device device) {
  DeviceInfo info = detail::runtime(device).info();
  if (device == cuda) info.fast_bfloat16 = info.compute_capability >= 80;
  return info;
}

void synchronize(Device device) {
  detail::check_not_capturing("synchronize");
  detail::fusion::flush();
  detail::runtime(device).synchronize();
}

MemoryStats memory_stats(Device device) { return detail::runtime(device).stats(); }
void reset_peak_memory(Device device) { detail::runtime(device).reset_peak(); }
void empty_cache(Device device) { detail::runtime(device).empty_cache(); }

void set_deterministic(bool on) { deterministic_mode = on; }
bool deterministic() { return deterministic_mode; }

}  // namespace flashgrad
