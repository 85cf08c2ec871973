#include "addresses.h"

#include <mutex>

namespace flashgrad {
namespace {

struct LiveModules {
  std::mutex mutex;
  std::set<const nn::Module*> all;
};

/// Never destroyed, since a global module may outlive any static.
LiveModules& live_modules() {
  static auto* const modules = new LiveModules;
  return *modules;
}

thread_local size_t* asked_size = nullptr;

/// C++ tells a base class the size of the whole object in one place only: a destroying operator delete, which runs
/// instead of the destructor. While `asked_size` is set, ours reports the size and destroys nothing.
[[gnu::noinline]] size_t size_of(const nn::Module& module) {
  size_t size = 0;
  const detail::ScopedValue<size_t*> asking(asked_size, &size);
#ifndef __clang_analyzer__
  delete &module;
#endif
  return size;
}

const void* start_of(const nn::Module& module) { return dynamic_cast<const void*>(&module); }

}  // namespace

void nn::Module::operator delete(Module* module, std::destroying_delete_t, size_t size, std::align_val_t alignment) {
  if (asked_size != nullptr) {
    *asked_size = size;
    return;
  }
  void* memory = dynamic_cast<void*>(module);
  module->~Module();
  const bool is_overaligned = static_cast<size_t>(alignment) > __STDCPP_DEFAULT_NEW_ALIGNMENT__;
  is_overaligned ? ::operator delete(memory, alignment) : ::operator delete(memory);
}

void detail::note_module_born(const nn::Module& module) {
  const std::lock_guard lock(live_modules().mutex);
  live_modules().all.insert(&module);
}

void detail::note_module_gone(const nn::Module& module) {
  const std::lock_guard lock(live_modules().mutex);
  live_modules().all.erase(&module);
}

bool detail::lies_in(uintptr_t address, const nn::Module& module) {
  return address - reinterpret_cast<uintptr_t>(start_of(module)) < size_of(module);
}

const nn::Module* detail::module_inside(const nn::Module& module) {
  const std::lock_guard lock(live_modules().mutex);
  // Members follow their base classes.
  const auto next = live_modules().all.upper_bound(&module);
  return next != live_modules().all.end() && lies_in(reinterpret_cast<uintptr_t>(*next), module) ? *next : nullptr;
}

}  // namespace flashgrad
