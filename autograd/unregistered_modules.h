// Detects a module that a model uses but never registered with `add`, such as a plain member or one in a std::vector.
// C++ cannot list a class's members, so the evidence comes from backward: gradients reach a module that has never been
// listed, moved to a device, loaded, frozen or put in train or eval mode.
#pragma once

#include <atomic>

#include "function.h"

namespace flashgrad::detail {

/// A module's identity, which its parameters point to. It keeps its address when the module moves, and may outlive it.
struct ModuleRecord {
  uint64_t created_at = next_timestamp();
  std::shared_ptr<ModuleRecord> parent;
  // These two are kept at the root.
  std::atomic<bool> is_known = false;         ///< the program has used the tree, or a part of it, as a module
  std::atomic<bool> has_users_class = false;  ///< only a user's class can have unregistered members

  ModuleRecord& root() { return parent ? parent->root() : *this; }
  static uint64_t next_timestamp();
};

/// The engine calls the first when a backward pass starts on this thread, and the second when it reaches a leaf.
void forget_unregistered();
void note_if_unregistered(const Tensor& leaf);

/// Returns a parameter that this thread's last backward pass reached, and whose unregistered module could be a member
/// of the model that holds `trained`. If `trained` is undefined, any unregistered module counts. Returns an undefined
/// tensor if there is none.
Tensor find_unregistered_parameter(const Tensor& trained);

/// A layer such as Dropout gets no gradients, so it is detected another way: it runs under NoGrad with no parent, and
/// could be a member of the model that this thread last put in eval mode.
void note_mode(const std::shared_ptr<ModuleRecord>& module, bool training);
bool has_missed_eval(const ModuleRecord& layer);

}  // namespace flashgrad::detail
