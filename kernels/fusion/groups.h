// Decides which ops share a kernel.
#pragma once

#include <list>

#include "graph.h"

namespace flashgrad::detail::fusion {

/// The ops of a group, as indices into the queue, in order. It allocates nothing, since each op starts as a group of
/// its own.
class Members {
 public:
  /// More would exceed the number of constants that a kernel's arguments hold.
  static constexpr size_t capacity = 48;

  void insert(int place) {
    size_t at = size_++;
    for (; at > 0 && places_[at - 1] > place; --at) places_[at] = places_[at - 1];
    places_[at] = static_cast<uint8_t>(place);
  }
  size_t size() const { return size_; }
  int operator[](size_t i) const { return places_[i]; }
  const uint8_t* begin() const { return places_.data(); }
  const uint8_t* end() const { return places_.data() + size_; }

 private:
  static_assert(most_ops <= 256);
  std::array<uint8_t, capacity> places_{};
  size_t size_ = 0;
};

/// Each op, in its group's shape.
using GroupedOps = std::vector<const Op*>;

/// Ops that one kernel can run, an element at a time: every dependency among them is between the same positions.
struct Group {
  Members members;
  OpSet set;
  OpSet ancestors;  ///< the ops of all groups that must run first
  /// It has a reduction, or results with one element for each row. So its last dimension must stay as it is.
  bool by_rows = false;
};

struct Grouping {
  Grouping(const QueuedOps& ops, const Graph& graph);

  /// In an order in which they may run.
  std::vector<Group> groups;
  GroupedOps ops;
  std::list<Op> reshaped;  ///< those that are no longer as they were queued
};

}  // namespace flashgrad::detail::fusion
