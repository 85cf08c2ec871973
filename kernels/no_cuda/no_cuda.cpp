// The CUDA back end of a build without the toolkit: it only says why there is none.
#include <filesystem>

#include "../backend/backend.h"
#include "../check.h"
#include "../distributed/collectives.h"
#include "../runtime/graph.h"
#include "../runtime/stopwatch.h"

namespace flashgrad::detail::cuda {

CudaStatus probe() {
  std::error_code ignored;
  const bool present =
      std::filesystem::exists("/dev/nvidiactl", ignored) || std::filesystem::exists("/dev/dxg", ignored);
  return {.gpu_present = present,
          .reason =
              "flashgrad was built without CUDA; it needs an NVIDIA GPU, the CUDA toolkit and FLASHGRAD_CUDA=ON, as in "
              "./run build"};
}

void select_device(int /*index*/) { fail("{}", probe().reason); }
Runtime& runtime() { fail("{}", probe().reason); }
std::unique_ptr<Download> start_download(const void* /*device*/, size_t /*bytes*/) { fail("{}", probe().reason); }
Backend& backend() { fail("{}", probe().reason); }
std::unique_ptr<Graph> record_graph(const std::function<void()>& /*enqueue*/) { fail("{}", probe().reason); }
std::unique_ptr<Stopwatch> stopwatch(const char* /*name*/) { fail("{}", probe().reason); }
std::unique_ptr<Collectives> connect(const World& /*world*/) { fail("{}", probe().reason); }

}  // namespace flashgrad::detail::cuda
