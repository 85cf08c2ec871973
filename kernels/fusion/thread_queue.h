// The ops that one thread has queued, and those that its flushes have kept for recomputation.
#pragma once

#include <mutex>
#include <thread>
#include <unordered_map>

#include "plan.h"

namespace flashgrad::detail::fusion {

/// Another thread may flush it, to get a tensor that the owning thread has handed over.
class Queue {
 public:
  /// Returns false if another thread has just queued a write to the same memory.
  bool push(const Op& op);
  /// Runs the queue if it writes `memory`, or with `readers_too`, reads it.
  void finish_with(Memory& memory, bool readers_too);
  /// Called before `memory` is allocated. Runs the queue if that frees memory which the allocation could reuse.
  void free_memory_for(const Memory& memory);
  /// Runs all its ops and recomputations.
  void flush();
  /// Whether ops or recomputations of another queue read it.
  bool is_read_elsewhere(Memory& memory);

 private:
  bool is_recorded_elsewhere() const;
  bool is_pinning_memory() const;
  int count_readers(const Memory& memory) const;
  void run(const RunOptions& options);
  /// A recomputation belongs to its result, so that it is destroyed with that and releases its operands.
  void keep_for_recompute(QueuedOps& unwritten);
  void list_recomputation(const std::shared_ptr<Memory>& result);
  bool can_recompute(const Memory* memory) const;
  /// Queues the op that recomputes `memory`, if there is one.
  void requeue(Memory* memory);
  /// Recomputations that read `memory` must run before it changes.
  void requeue_readers(const Memory& memory);

  std::mutex mutex_;
  QueuedOps ops_;
  std::vector<std::weak_ptr<Memory>> recomputations_;  ///< some have since died or been queued again
  std::unordered_map<const Memory*, std::vector<std::weak_ptr<Memory>>> recomputations_by_input_;
  size_t next_sweep_ = 0;
  uint64_t checked_ = 0;  ///< the allocations that `free_memory_for` has covered
  /// The thread that is recording its ops into a graph, if any. No other may run them.
  std::thread::id recorder_;
};

}  // namespace flashgrad::detail::fusion
