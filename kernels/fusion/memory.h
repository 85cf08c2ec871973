// A tensor's bytes, and the queued ops that have yet to read or write them.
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
  /// Does not flush any queue. Kernels get their addresses from `settle`, which does.
  char* data();
  /// Counts the allocations of all threads.
  static uint64_t allocations();
  bool was_allocated_after(uint64_t count) const { return is_allocated() && allocation_ >= count; }

  /// While a kernel writes it over an input that nobody needs afterwards: that input's memory.
  Memory* donor = nullptr;
  void keep_donation() {
    buffer_.emplace(std::move(*donor->buffer_));
    std::exchange(donor, nullptr)->buffer_.reset();
  }

  std::atomic<bool> has_tensors = true;
  /// The program holds a span of it, whose reads and writes no queue can see. So ops on it run at once.
  std::atomic<bool> is_spanned = false;
  /// A backward pass needs it, so it is going to live long.
  std::atomic<bool> is_saved = false;

  /// How many ops read it and write it, in queues or as recomputations; and how many of those readers are
  /// recomputations.
  std::atomic<int> readers = 0, writers = 0, recompute_readers = 0;
  /// The one queue that holds those writers, and may touch `recomputation`. Another takes its place under the mutex.
  std::atomic<Queue*> queue = nullptr;
  std::mutex queue_mutex;
  /// Why the op that should have made its values could not run. Whoever asks for them gets this error.
  std::exception_ptr failure;
  /// For a value that was cheap enough not to be written: the op that recomputes it. It counts as a writer.
  std::unique_ptr<QueuedOp> recomputation;

  /// Whether anyone but the queued ops can still read it.
  bool is_wanted() const { return has_tensors || recompute_readers > 0; }

 private:
  std::optional<Buffer> buffer_;
  uint64_t allocation_ = 0;
};

/// Keeps a Memory alive, and holds one count in one of its counters meanwhile.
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
