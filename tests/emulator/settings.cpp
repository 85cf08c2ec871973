#include "settings.h"

#include <cstdlib>

#include "check.h"

namespace flashgrad::detail::emulator {
namespace {

std::string variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

}  // namespace

cuda::driver::Properties gpu_of(const std::string& capability) {
  const auto model = [&](int number, int shared_kib) {
    cuda::driver::Properties properties;
    properties.name = "emulated GPU " + capability;
    properties.compute_capability = number;
    properties.sm_count = 3;  // so few that persistent kernels loop even in small tests
    properties.shared_bytes = shared_kib * 1024;
    properties.memory_bytes = int64_t{4} << 30;
    properties.cache_memory = variable("FLASHGRAD_EMULATED_CACHING", "0") != "0";
    return properties;
  };
  if (capability == "7.5") return model(75, 64);
  if (capability == "8.6") return model(86, 99);
  check(capability == "9.0", "FLASHGRAD_EMULATED_CARD must be 7.5, 8.6 or 9.0, not {}", capability);
  return model(90, 227);
}

cuda::driver::Properties& gpu() {
  static auto& properties = *new cuda::driver::Properties(gpu_of(variable("FLASHGRAD_EMULATED_CARD", "9.0")));
  return properties;
}

unsigned thread_order_seed() { return std::strtoul(variable("FLASHGRAD_EMULATED_SEED", "1").c_str(), nullptr, 10); }

bool has_compiler() { return variable("FLASHGRAD_EMULATED_COMPILER", "1") != "0"; }

}  // namespace flashgrad::detail::emulator
