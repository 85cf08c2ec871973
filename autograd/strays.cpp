#include "strays.h"

#include "../tensor/impl.h"

namespace flashgrad::detail {
namespace {

thread_local std::vector<std::weak_ptr<TensorImpl>> strays;
thread_local std::weak_ptr<ModuleRecord> evaluated;

/// A member is constructed after its class's base.
bool could_be_member(const ModuleRecord& root, const ModuleRecord& model) {
  return !root.is_known && model.has_users_class && root.birth > model.birth;
}

}  // namespace

uint64_t ModuleRecord::next_birth() {
  static std::atomic<uint64_t> births = 0;
  return births++;
}

void forget_strays() { strays.clear(); }

void note_if_stray(const Tensor& leaf) {
  const auto& module = leaf.impl().module;
  if (module && !module->root().is_known) strays.emplace_back(leaf.shared_impl());
}

Tensor stray_beside(const Tensor& trained) {
  if (strays.empty()) return {};
  if (trained.defined() && !trained.impl().module) return {};
  for (const auto& weak : strays) {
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
