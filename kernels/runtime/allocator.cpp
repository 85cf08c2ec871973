#include "allocator.h"

#include <bit>
#include <utility>

#include "../check.h"
#include "../portable/scalar.h"

namespace flashgrad::detail {
namespace {

// Rounding up lets tensors of nearly one size share blocks.
size_t block_size(size_t bytes, const Allocator::Policy& policy) {
  if (!policy.caches) return bytes;
  const size_t step = std::max(std::bit_floor(bytes) / policy.sizes_per_doubling, policy.smallest_step);
  return ceil_div(bytes, step) * step;
}

// The smallest free block of `bytes` to `most` bytes, whose size replaces `bytes`.
void* take(Allocator::Pool& pool, size_t& bytes, size_t most) {
  for (auto at = pool.free.lower_bound(bytes); at != pool.free.end() && at->first <= most; ++at) {
    auto& [size, blocks] = *at;
    if (blocks.empty()) continue;
    void* memory = blocks.back();
    blocks.pop_back();
    bytes = size;
    return memory;
  }
  return nullptr;
}

}  // namespace

void* Allocator::allocate(size_t bytes) {
  size_t size = block_size(std::max<size_t>(bytes, 1), policy_);
  const std::lock_guard lock(mutex_);
  const auto recording = recordings_.find(std::this_thread::get_id());
  Pool& pool = recording != recordings_.end() ? *recording->second : shared_;
  // A recording takes over the blocks that the plain step before it left, so that the step's memory does not double.
  const auto reuse = [&](size_t most) {
    void* found = take(pool, size, most);
    return found != nullptr ? found : take(shared_, size, most);
  };

  void* memory = reuse(size);
  if (memory == nullptr) memory = fresh_block(size);
  if (memory == nullptr) {
    release_cached();
    memory = fresh_block(size);
  }
  if (memory == nullptr) memory = reuse(SIZE_MAX);
  if (memory == nullptr) throw OutOfMemory(refusal(format_bytes(static_cast<int64_t>(bytes)), stats_));

  blocks_[memory] = {size, &pool};
  pool.used += static_cast<int64_t>(size);
  pool.peak = std::max(pool.peak, pool.used);
  stats_.used_bytes += static_cast<int64_t>(size);
  stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.used_bytes);
  return memory;
}

void Allocator::release(void* memory) noexcept {
  const std::lock_guard lock(mutex_);
  const Block block = blocks_[memory];
  block.pool->free[block.bytes].push_back(memory);
  block.pool->used -= static_cast<int64_t>(block.bytes);
  stats_.used_bytes -= static_cast<int64_t>(block.bytes);
  if (!policy_.caches) release_cached();
}

void* Allocator::fresh_block(size_t bytes) {
  void* memory = acquire(bytes, stats_);
  if (memory != nullptr) stats_.reserved_bytes += static_cast<int64_t>(bytes);
  return memory;
}

void Allocator::release_cached() noexcept {
  // A GPU's driver waits for the device before it frees, which would break a recording.
  if (!recordings_.empty()) return;
  for (const auto& [bytes, blocks] : shared_.free) {
    for (void* memory : blocks) {
      blocks_.erase(memory);
      give_back(memory);
      stats_.reserved_bytes -= static_cast<int64_t>(bytes);
    }
  }
  shared_.free.clear();
}

size_t Allocator::bytes_of(void* memory) {
  const std::lock_guard lock(mutex_);
  return blocks_.at(memory).bytes;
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
  recordings_[std::this_thread::get_id()] = &pool;
}

void Allocator::leave() {
  const std::lock_guard lock(mutex_);
  recordings_.erase(std::this_thread::get_id());
}

void Allocator::count_replay(const Pool& pool) {
  const std::lock_guard lock(mutex_);
  stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.used_bytes - pool.used + pool.peak);
}

void Allocator::dissolve(Pool& pool) noexcept {
  const std::lock_guard lock(mutex_);
  for (const auto& [bytes, blocks] : std::exchange(pool.free, {})) {
    std::vector<void*>& shared = shared_.free[bytes];
    shared.insert(shared.begin(), blocks.begin(), blocks.end());
  }
  shared_.used += pool.used;
  for (auto& [memory, block] : blocks_) {
    if (block.pool == &pool) block.pool = &shared_;
  }
  if (!policy_.caches) release_cached();
}

}  // namespace flashgrad::detail
