// The host as a device.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <fstream>

#include "../backend/backend.h"
#include "../check.h"
#include "../runtime/machine.h"
#include "onednn/onednn.h"

namespace flashgrad::detail::cpu {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr bool caching = false;
#else
constexpr bool caching = true;
#endif

constexpr size_t alignment = 64;

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name") && line.find(": ") != std::string::npos) return line.substr(line.find(": ") + 2);
  }
  return "CPU";
}

/// A sweep through a large tensor then misses the TLB far less often. It is only advice, so a refusal is no error.
void ask_for_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t huge_page = 2 << 20;
  if (std::align(huge_page, huge_page, memory, bytes) != nullptr)
    madvise(memory, bytes / huge_page * huge_page, MADV_HUGEPAGE);
#endif
}

class CpuRuntime final : public Runtime {
 public:
  CpuRuntime() : Runtime({.caches = caching, .smallest_step = alignment, .sizes_per_doubling = 8}) {}

  DeviceInfo info() override {
    return {.name = name_,
            .processors = num_threads(),
            .memory_bytes = memory_share(),
            .fast_bfloat16 = onednn::multiplies_bfloat16()};
  }
  void upload(void* device, const void* host, size_t bytes) override { std::memcpy(device, host, bytes); }
  void download(void* host, const void* device, size_t bytes) override { std::memcpy(host, device, bytes); }
  void synchronize() override {}

 private:
  void* acquire(size_t bytes, const MemoryStats& stats) override {
    // The system would overcommit, and kill the process later. This also keeps blocks of sizes that are no longer used
    // from piling up in the cache.
    const auto size = static_cast<int64_t>(bytes);
    const int64_t needed = std::max(stats.peak_bytes, stats.used_bytes + size);
    if (stats.reserved_bytes + size > std::min(limit_, needed + needed / 2 + (int64_t{64} << 20))) return nullptr;
    void* memory = nullptr;
    if (posix_memalign(&memory, alignment, bytes) != 0) return nullptr;
    ask_for_huge_pages(memory, bytes);
    return memory;
  }
  void give_back(void* memory) noexcept override { std::free(memory); }
  std::string refusal(const std::string& asked, const MemoryStats& stats) override {
    return message("out of memory on the cpu: asked for {}, while tensors hold {} of {}", asked,
                   format_bytes(stats.used_bytes), format_bytes(limit_));
  }

  const std::string name_ = processor_name();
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
