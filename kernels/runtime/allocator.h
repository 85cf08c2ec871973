#pragma once

#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "../device.h"

namespace flashgrad::detail {

/// Keeps released memory for reuse, since a training step asks for the same sizes each time. Fresh memory costs a fault
/// for each page on the host, and a wait for the device on a GPU. A GPU's work runs in order on one stream, so a block
/// may be handed out again while kernels that use it are still queued.
class Allocator {
 public:
  /// Free blocks by size. A graph has a pool of its own, since each replay writes to the blocks that it released.
  struct Pool {
    std::map<size_t, std::vector<void*>> free;  ///< the last of a size is the likeliest to be still in a cache
    int64_t used = 0;
    int64_t peak = 0;
  };
  struct Policy {
    /// If not, each block has its exact size, so that a checker sees any access past its end.
    bool caches;
    size_t smallest_step, sizes_per_doubling;
  };

  explicit Allocator(const Policy& policy) : policy_(policy) {}
  virtual ~Allocator() = default;

  /// At least 64-byte aligned, and never null. Throws OutOfMemory.
  void* allocate(size_t bytes);
  void release(void* memory) noexcept;
  /// The size of the block that starts at `memory`.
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

  /// Fresh memory, or null. After a refusal the cache is emptied, and it is asked once more.
  virtual void* acquire(size_t bytes, const MemoryStats& stats) = 0;
  virtual void give_back(void* memory) noexcept = 0;
  virtual std::string refusal(const std::string& asked, const MemoryStats& stats) = 0;

  void* fresh_block(size_t bytes);
  void release_cached() noexcept;

  const Policy policy_;
  std::mutex mutex_;
  Pool shared_;
  std::map<std::thread::id, Pool*> recordings_;
  std::unordered_map<void*, Block> blocks_;  ///< free ones too, so that reusing one allocates nothing
  MemoryStats stats_;
};

}  // namespace flashgrad::detail
