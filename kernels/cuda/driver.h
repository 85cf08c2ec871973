// Everything that host code asks of the GPU. driver/ implements it on the CUDA runtime, cuBLASLt and NVRTC. Work goes
// to the process's one stream, or to the graph that the calling thread is recording. Every failure throws. cuBLASLt,
// NVRTC and NCCL are opened at run time, so the same binary runs on a machine without them.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "../backend/arguments.h"
#include "../device.h"
#include "../runtime/graph.h"
#include "../runtime/runtime.h"

namespace flashgrad::detail::cuda {
struct TensorMap;
}

namespace flashgrad::detail::cuda::driver {

struct Properties {
  std::string name;
  int compute_capability = 0;  ///< 86 for 8.6; less than the GPU's if the build has only older code for it
  int sm_count = 0;
  int shared_bytes = 0;  ///< the most that one block may have
  int64_t memory_bytes = 0;
  bool cache_memory = true;
  int gpu_capability = 0;  ///< the GPU's own capability, where that differs
};

/// Never throws, and creates no context.
CudaStatus probe();
void select_device(int index);
const Properties& properties();

/// 256-byte aligned, or null if the device is full. Allowed while recording.
void* allocate(size_t bytes);
void release(void* memory) noexcept;
void upload(void* device, const void* host, size_t bytes);
void download(void* host, const void* device, size_t bytes);
std::unique_ptr<Download> start_download(const void* device, size_t bytes);
void fill_zero(void* device, size_t bytes);
void synchronize();

/// The address of an `entry<Kernel>`, or a result of `load`.
struct Function {
  const void* handle = nullptr;
  bool loaded = false;
};

struct Launch {
  const char* name = "";
  int64_t blocks = 0;
  int threads = 0;
  size_t shared_bytes = 0;
};

/// `kernel` is the kernel struct, which is copied.
void launch(Function function, const Launch& launch, const void* kernel, size_t kernel_bytes);

/// Whether the run-time compiler is installed, and knows this GPU. The first call loads it.
bool has_compiler();
/// The compiler's version and target, for the key of the kernel cache.
std::string compiler_identity();
/// Compiles source that includes kernel headers by their path under kernels/, as in "cuda/platform.h".
std::string compile(const std::string& source);
/// The entry points, named by FG_EXPORT_KERNEL, of a result of `compile`. They stay loaded.
std::vector<Function> load(const std::string& binary, const std::vector<std::string>& symbols);

/// A matmul may have a bias only if its width is a multiple of 8, and it is not in float64.
void matmul(const MatmulArgs& args);

/// Describes strided 16-bit `tensor` [batch, heads, rows, columns] for boxes of `box_rows` x `box_columns`, swizzled
/// over the width of a box's row (64 or 128 bytes).
void tensor_map(TensorMap& map, const View& tensor, int box_rows, int box_columns);

/// Records the work that `enqueue` starts on this thread, without running it.
std::unique_ptr<Graph> record(const std::function<void()>& enqueue);

}  // namespace flashgrad::detail::cuda::driver
