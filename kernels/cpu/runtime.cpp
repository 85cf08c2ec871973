// The host as a device.
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>

#include "../backend.h"
#include "../check.h"

namespace flashgrad::detail::cpu {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr bool caching = false;
#else
constexpr bool caching = true;
#endif

constexpr size_t alignment = 64;

int64_t memory_limit() {
  int64_t limit = static_cast<int64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  int64_t container = 0;
  if (std::ifstream("/sys/fs/cgroup/memory.max") >> container) limit = std::min(limit, container);
  return limit;
}

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name") && line.find(": ") != std::string::npos) return line.substr(line.find(": ") + 2);
  }
  return "CPU";
}

class CpuRuntime final : public Runtime {
 public:
  CpuRuntime() : Runtime({.caches = caching, .smallest_step = alignment, .sizes_per_doubling = 8}) {}

  DeviceInfo info() override { return {.name = processor_name(), .processors = num_threads(), .memory_bytes = limit_}; }
  void upload(void* device, const void* host, size_t bytes) override { std::memcpy(device, host, bytes); }
  void download(void* host, const void* device, size_t bytes) override { std::memcpy(host, device, bytes); }
  void synchronize() override {}

 private:
  void* acquire(size_t bytes, const MemoryStats& stats) override {
    // The system would promise more than it has, and kill the process later. Nor may sizes pile up in the cache that
    // are no longer asked for.
    const auto size = static_cast<int64_t>(bytes);
    const int64_t needed = std::max(stats.peak_bytes, stats.used_bytes + size);
    if (stats.reserved_bytes + size > std::min(limit_, needed + needed / 2 + (int64_t{64} << 20))) return nullptr;
    void* memory = nullptr;
    return posix_memalign(&memory, alignment, bytes) == 0 ? memory : nullptr;
  }
  void give_back(void* memory) noexcept override { std::free(memory); }
  std::string refusal(const std::string& asked, const MemoryStats& stats) override {
    return message("out of memory on the cpu: asked for {}, while tensors hold {} of {}", asked,
                   format_bytes(stats.used_bytes), format_bytes(limit_));
  }

  const int64_t limit_ = memory_limit();
};

}  // namespace

Runtime& runtime() {
  // Never destroyed, since static tensors may outlive it.
  static auto* const instance = new CpuRuntime;
  return *instance;
}

Backend& backend() {
  static CpuBackend instance;
  return instance;
}

}  // namespace flashgrad::detail::cpu
