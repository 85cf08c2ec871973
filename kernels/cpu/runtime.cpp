// Host memory, cached: a training step asks for the same sizes each time, and fresh pages cost a fault each.
#include <unistd.h>

#include <bit>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <mutex>
#include <unordered_map>

#include "../check.h"
#include "backend.h"

namespace flashgrad::detail::cpu {
namespace {

// AddressSanitizer sees a stray access only if each tensor is a block of its own exact size.
#ifdef __SANITIZE_ADDRESS__
constexpr bool caching = false;
#else
constexpr bool caching = true;
#endif

constexpr size_t alignment = 64;

/// Eight sizes for each power of two.
int64_t block_size(size_t bytes) {
  const size_t step = caching ? std::max(alignment, std::bit_floor(bytes) / 8) : 1;
  return static_cast<int64_t>(ceil_div(bytes, step) * step);
}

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
  DeviceInfo info() override { return {.name = processor_name(), .processors = num_threads(), .memory_bytes = limit_}; }

  void* allocate(size_t bytes) override {
    const int64_t size = block_size(bytes);
    const std::lock_guard lock(mutex_);
    void* memory = nullptr;
    if (auto found = cache_.find(size); found != cache_.end() && !found->second.empty()) {
      memory = found->second.back();
      found->second.pop_back();
    } else {
      memory = fresh_block(size);
    }
    stats_.used_bytes += size;
    stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.used_bytes);
    return memory;
  }

  void release(void* memory, size_t bytes) noexcept override {
    const int64_t size = block_size(bytes);
    const std::lock_guard lock(mutex_);
    stats_.used_bytes -= size;
    cache_[size].push_back(memory);
    if (!caching) free_cached();
  }

  MemoryStats memory_stats() override {
    const std::lock_guard lock(mutex_);
    return stats_;
  }
  void reset_peak_memory() override {
    const std::lock_guard lock(mutex_);
    stats_.peak_bytes = stats_.used_bytes;
  }
  void empty_cache() override {
    const std::lock_guard lock(mutex_);
    free_cached();
  }

  void upload(void* device, const void* host, size_t bytes) override { std::memcpy(device, host, bytes); }
  void download(void* host, const void* device, size_t bytes) override { std::memcpy(host, device, bytes); }
  void synchronize() override {}

 private:
  void* fresh_block(int64_t size) {
    // Sizes that are no longer asked for must not pile up.
    const int64_t needed = std::max(stats_.peak_bytes, stats_.used_bytes + size);
    if (stats_.reserved_bytes + size > std::min(limit_, needed + needed / 2 + (int64_t{64} << 20))) free_cached();

    // The system would promise more than it has, and kill the process later.
    void* memory = nullptr;
    if (stats_.used_bytes + size > limit_ || posix_memalign(&memory, alignment, size) != 0) {
      throw OutOfMemory(message("out of memory on the cpu: asked for {}, while tensors hold {} of {}",
                                format_bytes(size), format_bytes(stats_.used_bytes), format_bytes(limit_)));
    }
    stats_.reserved_bytes += size;
    return memory;
  }

  void free_cached() {
    for (const auto& [size, blocks] : cache_) {
      for (void* block : blocks) std::free(block);
    }
    cache_.clear();
    stats_.reserved_bytes = stats_.used_bytes;
  }

  const int64_t limit_ = memory_limit();
  std::mutex mutex_;
  std::unordered_map<int64_t, std::vector<void*>> cache_;
  MemoryStats stats_;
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
