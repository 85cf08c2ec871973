// Finds a module that takes part in a model but was never added to it, such as a plain member or one in a std::vector.
// C++ cannot list a class's members, so the sign is in the gradients: they reach a module that nobody has ever listed,
// moved to a device, loaded, frozen or put in a mode.
#pragma once

#include <atomic>

#include "function.h"

namespace flashgrad::detail {

/// What a parameter knows of its module. It stays in place when the module moves, and may outlive it.
struct ModuleRecord {
  uint64_t birth = next_birth();
  std::shared_ptr<ModuleRecord> parent;
  // These two are kept at the root.
  std::atomic<bool> is_known = false;         ///< the program has used the tree, or a part of it, as a module
  std::atomic<bool> has_users_class = false;  ///< only such a class can have members that it left out

  ModuleRecord& root() { return parent ? parent->root() : *this; }
  static uint64_t next_birth();
};

/// For the engine: a backward pass starts on this thread, and it reaches a leaf.
void forget_strays();
void note_if_stray(const Tensor& leaf);

/// A parameter that this thread's last pass reached, of an unknown module that could be a member of the one that holds
/// `trained`. With an undefined `trained`, of any unknown module. Undefined if there is none.
Tensor stray_beside(const Tensor& trained);

/// A layer such as Dropout gets no gradients. Its sign is that it runs under NoGrad, unknown and on its own, while the
/// model that this thread last put in eval mode is one that it could be a member of.
void note_mode(const std::shared_ptr<ModuleRecord>& module, bool training);
bool has_missed_eval(const ModuleRecord& layer);

}  // namespace flashgrad::detail
