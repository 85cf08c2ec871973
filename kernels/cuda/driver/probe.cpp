// Whether a GPU can be used, and if not, why.
#include <filesystem>
#include <fstream>
#include <sstream>

#include "../../check.h"
#include "context.h"

namespace flashgrad::detail::cuda::driver {
namespace {

// An NVIDIA display or 3D controller, whether or not it has a driver.
bool gpu_on_bus() {
  std::error_code error;
  for (const auto& device : std::filesystem::directory_iterator("/sys/bus/pci/devices", error)) {
    std::string vendor;
    std::string kind;
    std::ifstream(device.path() / "vendor") >> vendor;
    std::ifstream(device.path() / "class") >> kind;
    if (vendor == "0x10de" && kind.starts_with("0x03")) return true;
  }
  return false;
}

std::string version_text(int version) { return message("{}.{}", version / 1000, version % 1000 / 10); }

CudaStatus unusable(bool gpu_present, std::string reason) {
  return {.gpu_present = gpu_present, .reason = std::move(reason)};
}

struct Code {
  int capability = 0;
  bool needs_compiling = true;  ///< by the driver, from PTX
};

Code code_for(int gpu_capability) {
  Code best;
  // CMake's list, as in "75-virtual,80,90a-real". Machine code serves its own major version, and PTX every later one,
  // but code with a letter in its name serves one GPU only.
  std::istringstream list(FLASHGRAD_CUDA_ARCHITECTURES);
  for (std::string entry; std::getline(list, entry, ',');) {
    size_t digits = 0;
    const int built = std::stoi(entry, &digits);
    const bool same_family = built / 10 == gpu_capability / 10;
    const bool serves = entry[digits] == 'a'                               ? built == gpu_capability
                        : entry[digits] == 'f' || entry.ends_with("-real") ? same_family
                                                                           : true;
    if (!serves || built > gpu_capability) continue;
    best.capability = std::max(best.capability, built);
    if (same_family && !entry.ends_with("-virtual")) best.needs_compiling = false;
  }
  return best;
}

}  // namespace

int built_for(int gpu_capability) { return code_for(gpu_capability).capability; }

CudaStatus probe() {
  int driver_version = 0;
  cudaDriverGetVersion(&driver_version);
  if (driver_version == 0) {
    const bool present = gpu_on_bus();
    return unusable(present, present ? "the NVIDIA driver is not installed" : "no NVIDIA GPU or driver was found");
  }

  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaErrorInsufficientDriver) {
    return unusable(true, message("the NVIDIA driver supports CUDA {}, but this build needs {}; update the driver, or "
                                  "build with an older toolkit",
                                  version_text(driver_version), version_text(CUDART_VERSION)));
  }
  if (result != cudaSuccess) return unusable(gpu_on_bus(), message("CUDA says: {}", cudaGetErrorString(result)));

  int major = 0;
  int minor = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, 0);
  const int capability = major * 10 + minor;
  if (capability < 75) {
    return unusable(true, message("the GPU has compute capability {}.{}, and flashgrad needs 7.5", major, minor));
  }
  if (built_for(capability) == 0) {
    return unusable(true, message("this build has code for {}; build with -DCMAKE_CUDA_ARCHITECTURES={} for this GPU",
                                  FLASHGRAD_CUDA_ARCHITECTURES, capability));
  }
  // A driver runs the machine code of a newer toolkit of its major version, but cannot read that toolkit's PTX.
  if (code_for(capability).needs_compiling && driver_version < CUDART_VERSION) {
    return unusable(true,
                    message("this build has only CUDA {}'s PTX for this GPU, and the driver supports CUDA {}; update "
                            "the driver, or build with -DCMAKE_CUDA_ARCHITECTURES={}",
                            version_text(CUDART_VERSION), version_text(driver_version), capability));
  }
  return {.available = true, .gpu_present = true, .device_count = count};
}

}  // namespace flashgrad::detail::cuda::driver
