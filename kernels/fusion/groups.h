// Decides which ops share a kernel.
#pragma once

#include "graph.h"

namespace flashgrad::detail::fusion {

/// Ops that one kernel can run, an element at a time: wherever two of them meet, they meet at the same position.
struct Group {
  std::vector<int> members;  ///< in the queue's order
  OpSet set;
  OpSet ancestors;  ///< the ops of all groups that must run first
  /// It has a reduction, or results with one element for each row. So its last dimension must stay as it is.
  bool by_rows = false;
};

struct Grouping {
  Grouping(const QueuedOps& ops, const Graph& graph);

  /// In an order in which they may run.
  std::vector<Group> groups;
  /// Each op, in its group's shape.
  std::vector<Op> ops;
};

}  // namespace flashgrad::detail::fusion
