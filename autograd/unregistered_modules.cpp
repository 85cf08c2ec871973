#include "unregistered_modules.h"

#include "../tensor/impl.h"

namespace flashgrad::detail {
namespace {

thread_local std::vector<std::weak_ptr<TensorImpl>> unregistered_leaves;
thread_local std::weak_ptr<ModuleRecord> evaluated;

/// A member is constructed after the Module base of its class, so it is younger than its model.
bool could_be_member(const ModuleRecord& root, const ModuleRecord& model) {
  return !root.is_known && model.has_users_class && root.created_at > model.created_at;
}

}  // namespace

uint64_t ModuleRecord::next_timestamp() {
  static std::atomic<uint64_t> clock = 0;
  return clock++;
}

void forget_unregistered() { unregistered_leaves.clear(); }

void note_if_unregistered(const Tensor& leaf) {
  const auto& module = leaf.impl().module;
  if (module && !module->root().is_known) unregistered_leaves.emplace_back(leaf.shared_impl());
}

Tensor find_unregistered_parameter(const Tensor& trained) {
  if (unregistered_leaves.empty()) return {};
  if (trained.defined() && !trained.impl().module) return {};
  for (const auto& weak : unregistered_leaves) {
    Tensor leaf(weak.lock());
    if (!leaf.defined()) continue;
    const ModuleRecord& root = leaf.impl().module->root();
    if (trained.defined() ? could_be_member(root, trained.impl().module->root()) : !root.is_known) return leaf;
  }
  return {};
}

void note_mode(const std::shared_ptr<ModuleRecord>& module, bool training) { evaluated = training ? nullptr : module; }

bool has_missed_eval(const ModuleRecord& layer) {
  if (layer.parent || grad_enabled()) return false;
  const auto model = evaluated.lock();
  return model && could_be_member(layer, model->root());
}

}  // namespace flashgrad::detail
