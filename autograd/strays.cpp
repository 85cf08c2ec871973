#include "strays.h"

#include "../tensor/impl.h"

namespace flashgrad::detail {
namespace {

thread_local std::vector<std::weak_ptr<TensorImpl>> strays;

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
  const ModuleRecord* model = trained.defined() && trained.impl().module ? &trained.impl().module->root() : nullptr;
  if (trained.defined() && (model == nullptr || !model->has_users_class)) return {};
  for (const auto& weak : strays) {
    Tensor leaf(weak.lock());
    if (!leaf.defined()) continue;
    // A member is constructed after its class's base.
    const ModuleRecord& stray = leaf.impl().module->root();
    if (!stray.is_known && (model == nullptr || stray.birth > model->birth)) return leaf;
  }
  return {};
}

}  // namespace flashgrad::detail
