// The ops that one thread has queued, and the recipes that its flushes have left.
#pragma once

#include <mutex>
#include <thread>
#include <unordered_map>

#include "plan.h"

namespace flashgrad::detail::fusion {

/// Another thread flushes it if it needs a tensor that its own has handed over.
class Queue {
 public:
  /// Returns false if another thread has just queued a write to the same memory.
  bool push(const Op& op);
  /// Runs the queue if it writes `memory`, or with `readers_too`, reads it.
  void finish_with(Memory& memory, bool readers_too);
  /// Runs the queue if it stands in the way of memory that another kernel could take. `memory` is that one's.
  void make_room_for(const Memory& memory);
  /// Runs all its ops and recipes.
  void flush();
  /// Whether ops or recipes of another queue read it.
  bool is_read_elsewhere(Memory& memory);

 private:
  bool is_recorded_elsewhere() const;
  bool is_hoarding() const;
  int count_readers(const Memory& memory) const;
  void run(const RunOptions& options);
  /// A recipe belongs to its result, so that it dies with that and lets go of its operands.
  void keep_as_recipes(QueuedOps& unwritten);
  void list_recipe(const std::shared_ptr<Memory>& result);
  bool has_recipe(const Memory* memory) const;
  /// Puts its recipe back in the queue, if it has one.
  void revive(Memory* memory);
  /// Recipes that read `memory` must run before it changes.
  void revive_readers(const Memory& memory);

  std::mutex mutex_;
  QueuedOps ops_;
  std::vector<std::weak_ptr<Memory>> recipes_;  ///< some have since died or been revived
  std::unordered_map<const Memory*, std::vector<std::weak_ptr<Memory>>> recipes_by_input_;
  size_t next_sweep_ = 0;
  uint64_t checked_ = 0;  ///< the allocations for which room has been made
  /// The thread that is recording its ops into a graph, if any. No other may run them.
  std::thread::id recorder_;
};

}  // namespace flashgrad::detail::fusion
