// Loading and launching kernels, and describing tensors to TMA.
#include <cuda.h>

#include <cstring>
#include <limits>
#include <map>
#include <mutex>

#include "../../check.h"
#include "context.h"
#include "library.h"
#include "nvrtc.h"

namespace flashgrad::detail::cuda::driver {
namespace {

struct Api {
  Library library{"libcuda.so.1", "the GPU"};
  FG_IMPORT(cuGetErrorString);
  FG_IMPORT(cuModuleLoadData);
  FG_IMPORT(cuModuleGetFunction);
  FG_IMPORT(cuFuncSetAttribute);
  FG_IMPORT(cuLaunchKernelEx);
  FG_IMPORT(cuTensorMapEncodeTiled);

  void ok(CUresult result, const char* doing) const {
    if (result == CUDA_SUCCESS) return;
    const char* text = nullptr;
    cuGetErrorString(result, &text);
    fail("cuda: {}: {}", doing, text != nullptr ? text : "unknown error");
  }
};

// The driver API needs the thread to have a context, which `stream` ensures.
const Api& api() {
  stream();
  static const Api instance;
  return instance;
}

CUfunction loaded(Function function) { return static_cast<CUfunction>(const_cast<void*>(function.handle)); }

// More than 48 KB of shared memory has to be asked for.
void allow_shared_memory(Function function, const Launch& launch) {
  if (launch.shared_bytes <= size_t{48} << 10) return;
  static std::mutex mutex;
  static std::map<const void*, int> allowed;
  const std::lock_guard lock(mutex);
  const auto bytes = static_cast<int>(launch.shared_bytes);
  if (bytes <= allowed[function.handle]) return;
  if (function.loaded) {
    api().ok(api().cuFuncSetAttribute(loaded(function), CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes),
             launch.name);
  } else {
    ok(cudaFuncSetAttribute(function.handle, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), launch.name);
  }
  allowed[function.handle] = bytes;
}

// Whether to use programmatic dependent launch; see await_earlier_kernels. A graph can hold such a launch from CUDA
// 12.3 on.
bool starts_early() {
  static const bool can = [] {
    int version = 0;
    cudaDriverGetVersion(&version);
    return properties().compute_capability >= 90 && version >= 12030;
  }();
  return can;
}

}  // namespace

void launch(Function function, const Launch& launch, const void* kernel, size_t /*kernel_bytes*/) {
  check(launch.blocks <= std::numeric_limits<int>::max(), "{}: {} blocks are more than a GPU can launch", launch.name,
        launch.blocks);
  cudaStream_t queue = stream();
  allow_shared_memory(function, launch);
  const auto blocks = static_cast<unsigned>(launch.blocks);
  const auto threads = static_cast<unsigned>(launch.threads);
  void* arguments[] = {const_cast<void*>(kernel)};
  const unsigned attributes = starts_early() ? 1 : 0;
  if (function.loaded) {
    CUlaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    early.value.programmaticStreamSerializationAllowed = 1;
    const auto shared = static_cast<unsigned>(launch.shared_bytes);
    const CUlaunchConfig config{blocks, 1, 1, threads, 1, 1, shared, queue, &early, attributes};
    api().ok(api().cuLaunchKernelEx(&config, loaded(function), arguments, nullptr), launch.name);
  } else {
    cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), launch.shared_bytes, queue, &early, attributes};
    ok(cudaLaunchKernelExC(&config, function.handle, arguments), launch.name);
  }
}

std::string compiler_identity() { return nvrtc::identity(properties().gpu_capability); }

bool has_compiler() {
  static const bool has = [] {
    try {
      return !compiler_identity().empty();
    } catch (const Error&) {
      return false;
    }
  }();
  return has;
}

std::string compile(const std::string& source) { return nvrtc::compile(source, properties().gpu_capability).binary; }

std::vector<Function> load(const std::string& binary, const std::vector<std::string>& symbols) {
  CUmodule module = nullptr;
  api().ok(api().cuModuleLoadData(&module, binary.c_str()), "loading a compiled kernel");
  std::vector<Function> functions;
  for (const std::string& symbol : symbols) {
    CUfunction function = nullptr;
    api().ok(api().cuModuleGetFunction(&function, module, symbol.c_str()), symbol.c_str());
    functions.push_back({function, true});
  }
  return functions;
}

void tensor_map(TensorMap& map, const View& tensor, int box_rows, int box_columns) {
  constexpr int rank = 4;
  constexpr int element_bytes = 2;
  // The innermost dimension comes first, and has no stride. One of size 1 may have any, so it gets a valid one.
  cuuint64_t sizes[rank];
  cuuint64_t strides[rank - 1];
  for (int i = 0; i < rank; ++i) {
    const int dim = rank - 1 - i;
    sizes[i] = tensor.shape[dim];
    if (i > 0) strides[i - 1] = tensor.shape[dim] == 1 ? 16 : tensor.strides[dim] * element_bytes;
  }
  const cuuint32_t box[rank] = {static_cast<cuuint32_t>(box_columns), static_cast<cuuint32_t>(box_rows), 1, 1};
  const cuuint32_t steps[rank] = {1, 1, 1, 1};
  const auto swizzle = box_columns * element_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  // Some toolkits align their type more strictly than the hardware needs.
  CUtensorMap encoded;
  const auto type = tensor.dtype == float16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  api().ok(api().cuTensorMapEncodeTiled(&encoded, type, rank, tensor.data, sizes, strides, box, steps,
                                        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
           "describing a tensor to TMA");
  static_assert(sizeof encoded == 128);
  std::memcpy(&map, &encoded, sizeof encoded);
}

}  // namespace flashgrad::detail::cuda::driver
