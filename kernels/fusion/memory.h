// A tensor's bytes, and what the queues have yet to do with them.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>

#include "../runtime/runtime.h"

namespace flashgrad::detail::fusion {

class Queue;
struct QueuedOp;

/// It is allocated when a kernel first needs it, which for most results inside a fused kernel is never.
class Memory : public std::enable_shared_from_this<Memory> {
 public:
  Memory(Device device, size_t bytes);
  ~Memory();

  const Device device;
  const size_t bytes;

  bool is_allocated() const { return buffer_.has_value(); }
  /// Heeds no queue. Kernels get their addresses from `settle`.
  char* data();
  /// Counts the allocations of all threads.
  static uint64_t allocations();
  bool was_allocated_after(uint64_t count) const { return is_allocated() && allocation_ >= count; }

  /// While a kernel writes it over an input that nobody needs afterwards: that one's memory.
  Memory* donor = nullptr;
  void keep_donation() {
    buffer_.emplace(std::move(*donor->buffer_));
    std::exchange(donor, nullptr)->buffer_.reset();
  }

  std::atomic<bool> has_tensors = true;
  /// The program holds a span of it, through which it reads and writes unseen. So no op on it may wait.
  std::atomic<bool> is_spanned = false;
  /// A backward pass needs it, so it is going to live long.
  std::atomic<bool> is_saved = false;

  /// How many ops read it and write it, in queues or as recipes; and how many of those readers are recipes.
  std::atomic<int> readers = 0, writers = 0, recipe_readers = 0;
  /// The one queue that holds those writers, and may touch `recipe`. Another takes its place under the mutex.
  std::atomic<Queue*> queue = nullptr;
  std::mutex queue_mutex;
  /// Why the op that should have made its values could not run. Whoever asks for them gets this error.
  std::exception_ptr failure;
  /// For a value that was cheap enough not to be written: the op that makes it again. It counts as a writer.
  std::unique_ptr<QueuedOp> recipe;

  /// Whether anyone but the queued ops can still read it.
  bool is_wanted() const { return has_tensors || recipe_readers > 0; }

 private:
  std::optional<Buffer> buffer_;
  uint64_t allocation_ = 0;
};

/// Keeps a Memory alive, and counts in one of its counters for as long.
class Claim {
 public:
  Claim() = default;
  Claim(Memory& memory, std::atomic<int>& counter) : memory_(memory.shared_from_this()), counter_(&counter) {
    ++counter;
  }
  Claim(Claim&&) = default;
  Claim& operator=(Claim&& other) noexcept {
    const Claim old(std::move(*this));
    memory_ = std::move(other.memory_);
    counter_ = other.counter_;
    return *this;
  }
  ~Claim() {
    if (memory_) --*counter_;
  }

 private:
  std::shared_ptr<Memory> memory_;
  std::atomic<int>* counter_ = nullptr;
};

}  // namespace flashgrad::detail::fusion
