#pragma once

#include <cstdint>
#include <string>

namespace flashgrad {

/// Where a tensor lives. A process uses one GPU; more GPUs take more processes.
enum class Device : unsigned char { cpu, cuda };

inline constexpr Device cpu = Device::cpu;
inline constexpr Device cuda = Device::cuda;

constexpr const char* name(Device device) { return device == cpu ? "cpu" : "cuda"; }

struct CudaStatus {
  bool available = false;
  bool gpu_present = false;  ///< true also for a GPU that cannot be used
  int device_count = 0;
  std::string reason;  ///< one line, when not available
};

struct DeviceInfo {
  std::string name;
  int processors = 0;          ///< CPU threads in use, or SMs
  int compute_capability = 0;  ///< 86 for 8.6; 0 on the CPU
  int64_t memory_bytes = 0;
  bool fast_bfloat16 = false;  ///< whether it has instructions for bfloat16 matmuls, and this build uses them
};

/// These leave out CUDA's own context and cuBLASLt's workspace.
struct MemoryStats {
  int64_t used_bytes = 0;      ///< held by live tensors
  int64_t peak_bytes = 0;      ///< the highest `used_bytes` since the last reset, counting what a replay fills
  int64_t reserved_bytes = 0;  ///< used, cached for reuse, or set aside for a captured step
};

const CudaStatus& cuda_status();
inline bool cuda_available() { return cuda_status().available; }
inline Device best_device() { return cuda_available() ? cuda : cpu; }
/// Chooses this process's GPU. Call it before the first use of `cuda`.
void set_cuda_device(int index);
DeviceInfo device_info(Device device);

/// Waits for the device, and throws any error that a kernel has flagged.
void synchronize(Device device);

MemoryStats memory_stats(Device device);
void reset_peak_memory(Device device);
/// Hands cached memory back to the system.
void empty_cache(Device device);

/// The CPU threads that one op may use, for every calling thread. The default is the cores that the affinity mask and
/// the control group allow, and the limit is 1,024. After `fork`, the child uses one thread. Under `ulimit -v` or `-d`,
/// threads share one malloc arena, and only as many start as have stacks that fit in an eighth of the limit.
void set_num_threads(int count);
int num_threads();

/// Makes GPU kernels add in a fixed order, so that runs repeat bit for bit. CPU kernels always do, at a given thread
/// count.
void set_deterministic(bool on);
bool deterministic();

}  // namespace flashgrad
