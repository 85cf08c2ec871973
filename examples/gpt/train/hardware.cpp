#include "hardware.h"

#include <flashgrad/kernels/error.h>
#include <fmt/format.h>

namespace flashgrad::gpt {

Device choose_device(const std::string& choice) {
  if (choice == "auto") return best_device();
  if (choice == "cpu") return cpu;
  if (choice != "cuda") throw Error("--device must be one of auto|cpu|cuda, not \"" + choice + "\"");
  if (!cuda_available()) throw Error("--device cuda cannot be used: " + cuda_status().reason);
  return cuda;
}

DType choose_dtype(const std::string& choice, Device device) {
  if (choice == "auto") return device_info(device).compute_capability >= 80 ? bfloat16 : float32;
  for (const DType dtype : {bfloat16, float32, float64}) {
    if (choice == name(dtype)) return dtype;
  }
  throw Error("--dtype must be one of auto|bfloat16|float32|float64, not \"" + choice + "\"");
}

std::string describe_device(Device device) {
  const DeviceInfo info = device_info(device);
  if (device == cpu)
    return fmt::format("cpu ({}, {} thread{})", info.name, info.processors, info.processors == 1 ? "" : "s");
  return fmt::format("cuda ({}, {} GiB)", info.name, (info.memory_bytes + (1 << 29)) >> 30);
}

}  // namespace flashgrad::gpt
