#include "graph.h"

#include "strides.h"

namespace flashgrad::detail::fusion {
namespace {

/// One operand of one op.
struct Use {
  const Memory* memory;
  int op, operand;
};

/// Links `use` to the earlier uses that overlap it, back to the last write that covers it wholly.
void link(Graph& graph, const QueuedOps& ops, const std::vector<Use>& earlier, const Use& use) {
  const Op& op = ops[use.op]->op;
  const Access& access = op.operands[use.operand];
  const bool writes = use.operand == 0;
  bool has_shared = false;
  for (size_t i = earlier.size(); i-- > 0;) {
    const Use& other = earlier[i];
    if (other.memory != use.memory || other.op == use.op) continue;
    const Op& before = ops[other.op]->op;
    const Access& met = before.operands[other.operand];
    const bool is_same = met == access && before.shape == op.shape;
    const Edge edge = {other.op, other.operand, use.op, use.operand};
    if (!writes && other.operand != 0) {
      if (is_same) graph.nodes[use.op].sharers[use.operand].set(other.op);
      const bool is_as_large = met.offset == access.offset && before.shape.numel() == op.shape.numel();
      if (!has_shared && is_as_large && !is_broadcast(access, op.shape) && !is_broadcast(met, before.shape)) {
        graph.shared_reads.push_back(edge);
        has_shared = true;
      }
      continue;
    }
    if (!is_same && !may_overlap(met, before.shape, access, op.shape)) continue;
    graph.dependencies.push_back(edge);
    if (other.operand != 0) continue;
    if (!writes) {
      graph.nodes[use.op].sharers[use.operand].set(other.op);
      graph.nodes[other.op].consumers.set(use.op);
    } else if (is_same || fills_its_memory(access, op.shape)) {
      graph.nodes[other.op].is_wanted = false;
    }
    if (is_same) return;
  }
}

}  // namespace

Graph::Graph(const QueuedOps& ops) : nodes(ops.size()) {
  const int count = static_cast<int>(ops.size());
  std::vector<Use> uses;
  uses.reserve(4 * ops.size());
  dependencies.reserve(2 * ops.size());
  for (int i = 0; i < count; ++i) {
    const Op& op = ops[i]->op;
    nodes[i].is_wanted = op.output().memory->is_wanted();
    // An op reads before it writes.
    for (const int operand : {1, 2, 3, 0}) {
      const Use use = {op.operands[operand].memory, i, operand};
      if (use.memory == nullptr) continue;
      link(*this, ops, uses, use);
      uses.push_back(use);
    }
  }
}

Graph graph_of_live(QueuedOps& ops) {
  Graph graph(ops);
  OpSet live;
  for (int i = static_cast<int>(ops.size()) - 1; i >= 0; --i) {
    live[i] = graph.nodes[i].is_wanted || (graph.nodes[i].consumers & live).any();
    if (!live[i]) ops[i] = nullptr;
  }
  return std::erase(ops, nullptr) == 0 ? std::move(graph) : Graph(ops);
}

}  // namespace flashgrad::detail::fusion
