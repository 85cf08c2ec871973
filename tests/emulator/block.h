// Runs a grid, one block at a time, with each thread a fiber. A warp runs until all its lanes wait, and only then does
// another start, in a seeded order: that opens the widest gaps between warps, in which a missing barrier shows.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "cuda/driver.h"
#include "machine.h"

namespace flashgrad::detail::emulator {

inline constexpr int max_threads = 1024;
inline constexpr int lanes = 32;

using Entry = void (*)(const void* kernel);

/// The memory of a user's kernel's `__shared__` variables. It is empty for any other kernel.
std::span<unsigned char> shared_variables(cuda::driver::Function function);

/// Throws if a thread faults or a block deadlocks.
void run_grid(Entry entry, const cuda::driver::Launch& launch, const void* kernel,
              std::span<unsigned char> shared_variables);

/// Suspends this thread until another wakes it. `reason` goes into the report of a deadlock.
void wait(const char* reason);
void wake(int thread);
/// Lets another warp go first, if one is ready.
void yield();

/// Threads that wait for the same event.
class Waiters {
 public:
  void join(const char* reason) {
    threads_.push_back(running.thread);
    wait(reason);
  }
  void wake_all() {
    for (const int thread : threads_) wake(thread);
    threads_.clear();
  }
  int size() const { return static_cast<int>(threads_.size()); }

 private:
  std::vector<int> threads_;
};

/// An instruction that all lanes of a warp execute together. The last to arrive runs it, on every lane's operands.
struct Collective {
  const char* name;
  void (*run)(const std::array<void*, lanes>& operands);
};
void meet(const Collective& instruction, void* operands);

/// A count of the blocks started so far.
uint64_t block_serial();

/// State that starts afresh with each block.
template <class State>
State& block_state() {
  static State state;
  static uint64_t owner = 0;
  if (owner != block_serial()) {
    owner = block_serial();
    state = State();
  }
  return state;
}

/// Has `check` run when this block's last thread has returned.
void at_block_exit(void (*check)());

/// Asynchronous work, which is committed in groups and done only when it is waited for.
template <class Work>
class Groups {
 public:
  void add(Work work) { items_.emplace_back(committed_, std::move(work)); }
  void commit() { ++committed_; }
  bool empty() const { return items_.empty(); }

  /// Does all but the latest `pending` groups.
  void finish(int pending) {
    auto item = items_.begin();
    for (; item != items_.end() && item->first < committed_ - pending; ++item) item->second();
    items_.erase(items_.begin(), item);
  }

 private:
  std::vector<std::pair<int, Work>> items_;
  int committed_ = 0;
};

// Each of these faults unless its rule holds.
void require_ampere(const char* instruction);
void require_shared(const void* pointer, size_t bytes, size_t alignment, const char* instruction);
void require_global(const void* pointer, size_t bytes, size_t alignment, const char* instruction);

/// A number below `bound`, from the generator of the thread order.
int random_below(int bound);

/// The inverse of `shared_address`.
unsigned char* shared_pointer(uint32_t address);

/// Where TMA and wgmma find the byte at a shared address, under a swizzle over `width` bytes.
inline uint32_t swizzled(uint32_t address, uint32_t width) { return address ^ (address >> 3 & (width - 16)); }

}  // namespace flashgrad::detail::emulator
