// What --device and --dtype mean on this machine, and what a run needs of it.
#include <fmt/format.h>

#include "../model/model_registry.h"
#include "settings.h"

namespace flashgrad::gpt {

Device choose_device(const std::string& choice) {
  if (choice == "auto") return best_device();
  if (choice == "cpu") return cpu;
  if (choice != "cuda") throw Error("--device must be one of auto|cpu|cuda, not \"" + choice + "\"");
  if (!cuda_available()) throw Error("--device cuda cannot be used: " + cuda_status().reason);
  return cuda;
}

DType choose_dtype(const std::string& choice, Device device) {
  if (choice == "auto") return device_info(device).fast_bfloat16 ? bfloat16 : device == cuda ? float16 : float32;
  for (const DType dtype : {bfloat16, float16, float32, float64}) {
    if (choice == name(dtype)) return dtype;
  }
  throw Error("--dtype must be one of auto|bfloat16|float16|float32|float64, not \"" + choice + "\"");
}

std::string describe_device(Device device) {
  const DeviceInfo info = device_info(device);
  if (device == cpu)
    return fmt::format("cpu ({}, {} thread{})", info.name, info.processors, info.processors == 1 ? "" : "s");
  return fmt::format("cuda ({}, {} GiB)", info.name, (info.memory_bytes + (1 << 29)) >> 30);
}

bool detail::keeps_bfloat16(const Settings& settings, Device device) {
  return settings.model.lora > 0 && choose_dtype(settings.dtype, device) == bfloat16;
}

detail::MemoryNeed detail::least_memory(const Settings& s, Device device, int processes) {
  const double element = element_size(choose_dtype(s.dtype, device));
  const ModelSize size = model_size(s.model);
  // A weight, its gradient and AdamW's two moments. Muon has one moment, and a custom optimizer is assumed to have one.
  const double trained = (s.optimizer == "adamw" ? 4 : 3) * std::max(element, 4.0);
  const int64_t sequences = std::max<int64_t>(s.batch / (s.accumulate * processes), 1);
  return {size.parameters * (s.model.lora > 0 ? element : trained),
          element * static_cast<double>(sequences * s.model.context) *
              (s.checkpoint_activations ? size.checkpointed_activations : size.activations)};
}

}  // namespace flashgrad::gpt
