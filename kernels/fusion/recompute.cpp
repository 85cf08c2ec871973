#include "recompute.h"

#include "strides.h"

namespace flashgrad::detail::fusion {
namespace {

constexpr int most_steps = 8;

/// What it takes to recompute a value.
struct Recomputation {
  /// Its one operand that is not broadcast. With two, reading them would cost more than the value itself, and the
  /// residual stream would become one long expression.
  const Access* source = nullptr;
  size_t largest_broadcast = 0;  ///< the bytes of memory behind any other operand
  int steps = 1;
  OpSet unwritten;  ///< the earlier ops that it runs again
};

class Planner {
 public:
  Planner(const QueuedOps& ops, const Memory* demanded) : ops_(ops), demanded_(demanded), recomputations_(ops.size()) {}

  /// Finds a cheap way to recompute op `at`, if there is one, given the fates of the ops before it.
  const std::optional<Recomputation>& find(int at, const std::vector<Fate>& fates) {
    const Op& op = ops_[at]->op;
    const Memory& out = *op.output().memory;
    Recomputation recomputation;
    const bool is_fresh = out.writers == 1 && !out.is_allocated() && fills_its_memory(op.output(), op.shape);
    if (demanded_ == nullptr || &out == demanded_ || !is_fresh || op.combine) return recomputations_[at];
    for (const Access& input : op.inputs()) {
      if (input.memory != nullptr && !take(recomputation, at, input, fates)) return recomputations_[at];
    }
    if (recomputation.steps <= most_steps) recomputations_[at] = recomputation;
    return recomputations_[at];
  }

  /// Whether recomputing the value moves no more bytes than reading it, and keeps no more memory alive. A source that
  /// backward needs anyway may be a few times as large, as the gates and values of a gated MLP are together.
  bool pays(int at) const {
    const Access &out = ops_[at]->op.output(), *source = recomputations_[at]->source;
    if (recomputations_[at]->largest_broadcast > out.memory->bytes) return false;
    if (source == nullptr) return true;
    const size_t allowed = (source->memory->is_saved && out.memory->is_saved ? 4 : 1) * out.memory->bytes;
    return element_size(source->dtype) <= element_size(out.dtype) && source->memory->bytes <= allowed;
  }
  const OpSet& unwritten(int at) const { return recomputations_[at]->unwritten; }

 private:
  bool take(Recomputation& recomputation, int at, const Access& input, const std::vector<Fate>& fates) const {
    if (input.memory == demanded_) return false;
    const Access* source = &input;
    for (int i = 0; i < std::ssize(ops_) && input.memory->writers > 0; ++i) {
      if (ops_[i]->op.output().memory != input.memory) continue;
      if (i > at) return false;
      if (fates[i] == Fate::written) continue;
      if (!recomputations_[i]) return false;
      source = recomputations_[i]->source;
      recomputation.largest_broadcast =
          std::max(recomputation.largest_broadcast, recomputations_[i]->largest_broadcast);
      recomputation.steps += recomputations_[i]->steps;
      recomputation.unwritten |= recomputations_[i]->unwritten;
      recomputation.unwritten.set(i);
    }
    if (source == nullptr) return true;
    if (is_broadcast(input, ops_[at]->op.shape)) {
      recomputation.largest_broadcast = std::max(recomputation.largest_broadcast, source->memory->bytes);
      return true;
    }
    if (recomputation.source != nullptr && *recomputation.source != *source) return false;
    recomputation.source = source;
    return true;
  }

  const QueuedOps& ops_;
  const Memory* demanded_;
  std::vector<std::optional<Recomputation>> recomputations_;
};

}  // namespace

std::vector<Fate> fates_of(const QueuedOps& ops, const Graph& graph, const std::vector<Group>& groups,
                           const Memory* demanded) {
  std::vector<Fate> fates(ops.size(), Fate::dropped);
  for (const Group& group : groups) {
    for (const int i : group.members) {
      // A result that no queued op reads was made for some other kernel, which will soon ask for it.
      const Graph::Node& node = graph.nodes[i];
      if (node.consumers.none() || (node.consumers & ~group.set).any()) fates[i] = Fate::written;
    }
  }
  Planner planner(ops, demanded);
  OpSet kept;
  for (int i = 0; i < std::ssize(ops); ++i) {
    if (fates[i] == Fate::written) continue;
    const bool can_recompute = planner.find(i, fates).has_value();
    if (!graph.nodes[i].is_wanted) continue;
    if (can_recompute && planner.pays(i)) {
      kept |= planner.unwritten(i);
      kept.set(i);
    } else {
      fates[i] = Fate::written;
    }
  }
  for (size_t i = 0; i < ops.size(); ++i) {
    if (kept[i]) fates[i] = Fate::recomputed;
  }
  return fates;
}

}  // namespace flashgrad::detail::fusion
