#include "allocator.h"

#include <bit>

#include "../check.h"
#include "driver.h"

namespace flashgrad::detail::cuda {
namespace {

thread_local Allocator::Pool* recording_pool = nullptr;

bool caches() { return driver::properties().cache_memory; }

// Sixteen sizes to each doubling let tensors of nearly one size share blocks, and waste at most a sixteenth.
size_t block_size(size_t bytes) {
  if (!caches()) return bytes;
  const size_t unit = std::max<size_t>(std::bit_floor(bytes) / 16, 512);
  return ceil_div(bytes, unit) * unit;
}

// The smallest free block of `bytes` to `most` bytes, whose size replaces `bytes`.
void* take(Allocator::Pool& pool, size_t& bytes, size_t most) {
  const auto found = pool.free.lower_bound(bytes);
  if (found == pool.free.end() || found->first > most) return nullptr;
  bytes = found->first;
  return pool.free.extract(found).mapped();
}

}  // namespace

void* Allocator::allocate(size_t bytes) {
  size_t size = block_size(bytes);
  const std::lock_guard lock(mutex_);
  Pool& pool = recording_pool != nullptr ? *recording_pool : shared_;
  // A recording takes over the blocks that the plain step before it left, rather than double them.
  const auto reuse = [&](size_t most) {
    void* found = take(pool, size, most);
    return found != nullptr ? found : take(shared_, size, most);
  };

  void* memory = reuse(size);
  if (memory == nullptr) memory = from_driver(size);
  if (memory == nullptr) {
    release_cached();
    memory = from_driver(size);
  }
  if (memory == nullptr) memory = reuse(SIZE_MAX);
  if (memory == nullptr) {
    throw OutOfMemory(message(
        "cuda: out of memory: asked for {}, while tensors hold {} and captured steps and the cache hold {} more, of "
        "the {} on {}",
        format_bytes(static_cast<int64_t>(bytes)), format_bytes(stats_.used_bytes),
        format_bytes(stats_.reserved_bytes - stats_.used_bytes), format_bytes(driver::properties().memory_bytes),
        driver::properties().name));
  }

  used_[memory] = {size, &pool};
  pool.used += static_cast<int64_t>(size);
  pool.peak = std::max(pool.peak, pool.used);
  stats_.used_bytes += static_cast<int64_t>(size);
  stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.used_bytes);
  return memory;
}

void Allocator::release(void* memory) noexcept {
  const std::lock_guard lock(mutex_);
  const Block block = used_.extract(memory).mapped();
  block.pool->free.emplace(block.bytes, memory);
  block.pool->used -= static_cast<int64_t>(block.bytes);
  stats_.used_bytes -= static_cast<int64_t>(block.bytes);
  if (!caches()) release_cached();
}

void* Allocator::from_driver(size_t bytes) {
  void* memory = driver::allocate(bytes);
  if (memory != nullptr) stats_.reserved_bytes += static_cast<int64_t>(bytes);
  return memory;
}

void Allocator::release_cached() noexcept {
  // The driver waits for the device before it frees, which would break a recording.
  if (recordings_ > 0) return;
  for (const auto& [bytes, memory] : shared_.free) {
    driver::release(memory);
    stats_.reserved_bytes -= static_cast<int64_t>(bytes);
  }
  shared_.free.clear();
}

size_t Allocator::bytes_of(void* memory) {
  const std::lock_guard lock(mutex_);
  return used_.at(memory).bytes;
}

void Allocator::empty_cache() {
  const std::lock_guard lock(mutex_);
  release_cached();
}

MemoryStats Allocator::stats() {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void Allocator::reset_peak() {
  const std::lock_guard lock(mutex_);
  stats_.peak_bytes = stats_.used_bytes;
}

void Allocator::enter(Pool& pool) {
  const std::lock_guard lock(mutex_);
  recording_pool = &pool;
  ++recordings_;
}

void Allocator::leave() {
  const std::lock_guard lock(mutex_);
  recording_pool = nullptr;
  --recordings_;
}

void Allocator::count_replay(const Pool& pool) {
  const std::lock_guard lock(mutex_);
  stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.used_bytes - pool.used + pool.peak);
}

void Allocator::dissolve(Pool& pool) noexcept {
  const std::lock_guard lock(mutex_);
  shared_.free.merge(pool.free);
  shared_.used += pool.used;
  for (auto& [memory, block] : used_) {
    if (block.pool == &pool) block.pool = &shared_;
  }
  if (!caches()) release_cached();
}

}  // namespace flashgrad::detail::cuda
