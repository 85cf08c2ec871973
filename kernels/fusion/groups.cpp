#include "groups.h"

#include "strides.h"

namespace flashgrad::detail::fusion {
namespace {

// A GPU's thread holds eight elements of every input at once, in registers.
constexpr int most_inputs = 12, most_operands = 22;
/// Many copies into one tensor are batched this many to a kernel, and the rest run alone. Otherwise each count would
/// need a kernel of its own.
constexpr size_t copies_at_once = 8;

/// Starts with a group for each op, and merges them greedily.
class Merger {
 public:
  Merger(const Graph& graph, Grouping& result)
      : graph_(graph), ops_(result.ops), reshaped_(result.reshaped), groups_(ops_.size()), group_of_(ops_.size()) {
    for (int i = 0; i < std::ssize(ops_); ++i) {
      groups_[i].members.insert(i);
      groups_[i].set.set(i);
      groups_[i].by_rows = ops_[i]->combine.has_value();
      group_of_[i] = i;
    }
    alive_ = group_of_;
    for (const Edge& edge : graph.dependencies) {
      groups_[edge.to].ancestors |= groups_[edge.from].ancestors;
      groups_[edge.to].ancestors.set(edge.from);
    }
  }

  /// Joins the two ops' groups, if one kernel can run both.
  void merge_along(const Edge& edge) {
    const int a = group_of_[edge.from], b = group_of_[edge.to];
    if (a == b || !may_join(groups_[a], groups_[b])) return;
    const Op &first = *ops_[edge.from], &second = *ops_[edge.to];
    const Access &left = first.operands[edge.from_operand], &right = second.operands[edge.to_operand];
    if (first.shape == second.shape && left == right && meet_in_place(a, b)) return join(a, b);
    const Region from = {left, first.shape}, to = {right, second.shape};
    if (reshape(b, to, a, from) || reshape(a, from, b, to)) join(a, b);
  }

  /// Whether the op's group writes a result that only later groups need.
  bool makes_a_temporary(int op) const {
    const Group& group = groups_[group_of_[op]];
    return std::ranges::any_of(group.members, [&](int member) {
      const Graph::Node& node = graph_.nodes[member];
      return !node.is_wanted && (node.consumers & ~group.set).any();
    });
  }

  /// Batches the copies that `cat` and `stack` leave when their inputs were in memory already.
  void batch_copies() {
    std::vector<int> batch;
    for (int i = 0; i < std::ssize(ops_); ++i) {
      const Op& op = *ops_[i];
      const auto parts = static_cast<size_t>(op.output().memory->writers);
      if (op.formula != Formula::copy || op.combine || parts < 2 || groups_[group_of_[i]].members.size() > 1) continue;
      const auto is_alike = [&](int other) {
        return ops_[other]->output().memory == op.output().memory && ops_[other]->shape == op.shape;
      };
      if (!std::ranges::all_of(batch, is_alike)) batch.clear();
      batch.push_back(i);
      if (batch.size() < std::min(parts, copies_at_once)) continue;
      for (const int other : std::span(batch).subspan(1)) {
        const Group &first = groups_[group_of_[batch[0]]], &next = groups_[other];
        if ((next.ancestors & first.set).none() && may_join(first, next)) join(group_of_[batch[0]], other);
      }
      batch.clear();
    }
  }

  /// Each group as soon as it can run, so that memory is freed in about the program's order.
  std::vector<Group> in_order() && {
    std::vector<Group> ordered;
    OpSet done;
    while (!alive_.empty()) {
      const auto next = std::ranges::find_if(alive_, [&](int g) { return (groups_[g].ancestors & ~done).none(); });
      done |= groups_[*next].set;
      ordered.push_back(groups_[*next]);
      alive_.erase(next);
    }
    return ordered;
  }

 private:
  bool may_join(const Group& a, const Group& b) const {
    if (a.members.size() + b.members.size() > Members::capacity) return false;
    const OpSet both = a.set | b.set, before = (a.ancestors | b.ancestors) & ~both;
    // No third group may have to run between the two.
    const auto lies_between = [&](int g) { return before[g] && (groups_[g].ancestors & both).any(); };
    if (std::ranges::any_of(alive_, lies_between)) return false;

    if (4 * (a.members.size() + b.members.size()) <= most_inputs) return true;
    int inputs = 0, outputs = 0;
    for (const Group* group : {&a, &b}) {
      for (const int member : group->members) {
        const Graph::Node& node = graph_.nodes[member];
        outputs += node.is_wanted || (node.consumers & ~both).any() ? 1 : 0;
        for (int i = 1; i < 4; ++i) {
          inputs += ops_[member]->operands[i].memory != nullptr && (node.sharers[i] & both).none() ? 1 : 0;
        }
      }
    }
    return inputs <= most_inputs && inputs + outputs <= most_operands;
  }

  /// Whether every dependency between two groups of one shape is elementwise: between the same positions.
  bool meet_in_place(int a, int b) const {
    return std::ranges::all_of(graph_.dependencies, [&](const Edge& edge) {
      const int from = group_of_[edge.from], to = group_of_[edge.to];
      const bool links_them = (from == a && to == b) || (from == b && to == a);
      return !links_them || ops_[edge.from]->operands[edge.from_operand] == ops_[edge.to]->operands[edge.to_operand];
    });
  }

  /// Gives group `moved` the shape of group `fixed`, so that its `anchor` becomes `wanted`. This undoes reshapes and
  /// transposes, and repeats work on a row's statistics along the row.
  bool reshape(int moved, Region anchor, int fixed, Region wanted) {
    Group& group = groups_[moved];
    const bool is_spread = is_per_row(wanted.access, wanted.shape) && !group.by_rows;
    if (group.by_rows && is_per_row(anchor.access, anchor.shape) && is_per_row(wanted.access, wanted.shape)) {
      // A per-row operand does not say which column matches which, so the column is added to its offset.
      for (Region* region : {&anchor, &wanted}) {
        region->access.offset *= region->shape.back();
        for (int64_t& stride : region->access.strides) stride *= region->shape.back();
        region->access.strides.back() = 1;
      }
    }
    if (anchor.shape.numel() * (is_spread ? wanted.shape.back() : 1) != wanted.shape.numel()) return false;
    if (!is_one_to_one(anchor.access, anchor.shape)) return false;
    if (!is_spread && !is_one_to_one(wanted.access, wanted.shape)) return false;
    if (group.by_rows && !keeps_rows(anchor, wanted)) return false;

    std::list<Op> seen_anew;
    GroupedOps others;
    for (const int member : group.members) {
      std::optional<Op> seen = follow(anchor, *ops_[member], wanted);
      if (!seen || (is_spread && seen->is_dropout())) return false;
      others.push_back(&seen_anew.emplace_back(*seen));
    }
    const auto exchange = [&] {
      for (size_t i = 0; i < others.size(); ++i) std::swap(ops_[group.members[i]], others[i]);
    };
    exchange();
    if (!meet_in_place(moved, fixed)) return exchange(), false;
    reshaped_.splice(reshaped_.end(), seen_anew);
    group.by_rows = group.by_rows || is_spread;
    return true;
  }

  static bool keeps_rows(const Region& anchor, const Region& wanted) {
    const auto column = [](const Shape& shape) {
      Access access = {.strides = Shape::filled(shape.size(), 0)};
      access.strides.back() = 1;
      return access;
    };
    return anchor.shape.back() == wanted.shape.back() &&
           follow(anchor, column(anchor.shape), wanted) == column(wanted.shape);
  }

  /// A group's number is that of its first op.
  void join(int a, int b) {
    if (a > b) std::swap(a, b);
    Group &kept = groups_[a], &gone = groups_[b];
    for (const int member : gone.members) {
      group_of_[member] = a;
      kept.members.insert(member);
    }
    kept.set |= gone.set;
    kept.ancestors = (kept.ancestors | gone.ancestors) & ~kept.set;
    kept.by_rows = kept.by_rows || gone.by_rows;
    std::erase(alive_, b);
    for (const int g : alive_) {
      if ((groups_[g].ancestors & kept.set).any()) groups_[g].ancestors |= kept.set | kept.ancestors;
    }
  }

  const Graph& graph_;
  GroupedOps& ops_;
  std::list<Op>& reshaped_;
  std::vector<Group> groups_;
  std::vector<int> group_of_, alive_;
};

}  // namespace

Grouping::Grouping(const QueuedOps& queued, const Graph& graph) {
  ops.reserve(queued.size());
  for (const auto& each : queued) ops.push_back(&each->op);
  Merger merger(graph, *this);
  // Only ops that touch the same memory are merged. Others may have the same shape by chance, and a new batch size
  // would then need new kernels.
  for (const Edge& edge : graph.dependencies) {
    if (edge.passes_a_value()) merger.merge_along(edge);
  }
  for (const Edge& edge : graph.shared_reads) {
    // Temporaries that are made together would all take memory at once.
    if (!merger.makes_a_temporary(edge.from) || !merger.makes_a_temporary(edge.to)) merger.merge_along(edge);
  }
  merger.batch_copies();
  groups = std::move(merger).in_order();
}

}  // namespace flashgrad::detail::fusion
