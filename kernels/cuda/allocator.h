#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "../device.h"

namespace flashgrad::detail::cuda {

/// Keeps released GPU memory for reuse, because the driver's own allocation is slow and waits for the device. All work
/// runs in order on one stream, so a block may be handed out again while kernels that use it are still queued.
class Allocator {
 public:
  /// Free blocks by size. A graph has a pool of its own, since each replay writes to the blocks that it released.
  struct Pool {
    std::multimap<size_t, void*> free;
    int64_t used = 0;
    int64_t peak = 0;
  };

  /// Throws OutOfMemory.
  void* allocate(size_t bytes);
  void release(void* memory) noexcept;
  size_t bytes_of(void* memory);
  void empty_cache();
  MemoryStats stats();
  void reset_peak();

  /// Between these calls, the calling thread's new blocks join `pool`.
  void enter(Pool& pool);
  void leave();
  /// Counts, towards the peak, the blocks that a replay fills.
  void count_replay(const Pool& pool);
  /// Hands the pool's blocks to the shared pool.
  void dissolve(Pool& pool) noexcept;

 private:
  struct Block {
    size_t bytes;
    Pool* pool;
  };

  void* from_driver(size_t bytes);
  void release_cached() noexcept;

  std::mutex mutex_;
  Pool shared_;
  std::unordered_map<void*, Block> used_;
  MemoryStats stats_;
  int recordings_ = 0;
};

}  // namespace flashgrad::detail::cuda
