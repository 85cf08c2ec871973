#include "plan.h"

#include "../backend/backend.h"
#include "../runtime/op_scope.h"
#include "donations.h"
#include "kernel.h"
#include "slices.h"

namespace flashgrad::detail::fusion {
namespace {

/// As in "mul, mean, add, rsqrt".
std::string callers_of(const Group& group, const QueuedOps& ops) {
  std::vector<std::string_view> seen;
  std::string list;
  for (const int member : group.members) {
    const std::string& caller = ops[member]->caller;
    if (caller.empty() || std::ranges::find(seen, caller) != seen.end()) continue;
    list += (seen.empty() ? "" : ", ") + caller;
    seen.push_back(caller);
  }
  return list;
}

void run_for_its_caller(const QueuedOp& queued) {
  const OpScope::Instead caller(queued.caller.c_str());
  run_alone(queued.op);
}

/// Returns false if its ops ran one by one, and so wrote all their results.
bool run_group(const Group& group, QueuedOps& ops, const GroupedOps& regrouped, const std::vector<Fate>& fates) {
  const QueuedOp& first = *ops[group.members[0]];
  if (group.members.size() == 1 || backend(first.op.device()).can_fuse()) {
    const OpScope::Instead unnamed(nullptr);
    Donations donations(group, regrouped, fates);
    if (group.members.size() == 1) run_for_its_caller(first);
    if (group.members.size() == 1 || run_as_one_kernel(group, regrouped, fates, callers_of(group, ops))) {
      donations.keep();
      return true;
    }
  }
  for (const int member : group.members) {
    run_for_its_caller(*ops[member]);
    ops[member] = nullptr;
  }
  return false;
}

void abandon(const Group& group, QueuedOps& ops, const std::exception_ptr& error) {
  for (const int member : group.members) {
    if (ops[member] != nullptr && ops[member]->makes_new_values) ops[member]->op.output().memory->failure = error;
    ops[member] = nullptr;
  }
}

}  // namespace

void run_ops(QueuedOps& ops, const RunOptions& options, QueuedOps& recomputations) {
  if (ops.empty()) return;
  split_into_slices(ops);
  const Graph graph = graph_of_live(ops);
  const Grouping grouping(ops, graph);
  const std::vector<Fate> fates = fates_of(ops, graph, grouping.groups, options.demanded);

  OpSet postponed;
  for (size_t i = ops.size() * 3 / 4; i < ops.size(); ++i) postponed[i] = options.leaves_the_latest;
  const auto waits = [&](const Group& group) { return ((group.set | group.ancestors) & postponed).any(); };
  size_t leaving = 0;
  for (const Group& group : grouping.groups) leaving += waits(group) ? 0 : group.members.size();
  if (leaving < ops.size() / 4) postponed.reset();

  std::exception_ptr error;
  OpSet failed;
  for (const Group& group : grouping.groups) {
    bool is_fused = false;
    try {
      if ((group.ancestors & failed).any()) std::rethrow_exception(error);
      if (waits(group)) continue;
      is_fused = run_group(group, ops, grouping.ops, fates);
    } catch (...) {
      error = std::current_exception();
      failed |= group.set;
      abandon(group, ops, error);
    }
    for (const int member : group.members) {
      if (is_fused && fates[member] == Fate::recomputed) recomputations.push_back(std::move(ops[member]));
      ops[member] = nullptr;
    }
  }
  std::erase(ops, nullptr);
  if (error) std::rethrow_exception(error);
}

}  // namespace flashgrad::detail::fusion
