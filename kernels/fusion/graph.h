// Which queued ops must run before which.
#pragma once

#include <bitset>

#include "op.h"

namespace flashgrad::detail::fusion {

/// The most ops that are planned together.
inline constexpr int most_ops = 256;
/// Ops by their places in the queue.
using OpSet = std::bitset<most_ops>;

/// Operand `to_operand` of op `to` reaches elements that operand `from_operand` of the earlier op `from` does.
struct Edge {
  int from, from_operand;
  int to, to_operand;

  bool passes_a_value() const { return from_operand == 0 && to_operand != 0; }
};

struct Graph {
  explicit Graph(const QueuedOps& ops);

  struct Node {
    /// Someone outside the queue may read its output, which no later op overwrites.
    bool is_wanted = false;
    OpSet consumers;
    /// For each input, the earlier ops that write those elements, or that read just the same ones.
    std::array<OpSet, 4> sharers;
  };
  std::vector<Node> nodes;
  /// Of each pair, at least one writes. In the order of `to`.
  std::vector<Edge> dependencies;
  /// Both read the same large operand, which one kernel would load once.
  std::vector<Edge> shared_reads;
};

/// Drops the ops whose results nobody can read, and links the others.
Graph graph_of_live(QueuedOps& ops);

}  // namespace flashgrad::detail::fusion
