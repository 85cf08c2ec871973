// What the files that call oneDNN share. It may be of version 2 or 3.
#pragma once

#include <dnnl.hpp>

#include <cstdlib>
#include <map>
#include <optional>

#include "../../runtime/machine.h"
#include "../../runtime/runtime.h"
#include "../parallel.h"
#include "onednn.h"

namespace flashgrad::detail::cpu::onednn {

using Layout = dnnl::memory::desc;
using Type = dnnl::memory::data_type;

/// A oneDNN built on TBB or another runtime would start threads of its own beside ours, and ignore LibraryThreads. This
/// checks the library that was loaded, which need not be the one whose headers were compiled.
inline bool is_enabled() {
  static const bool enabled = dnnl::version()->cpu_runtime == DNNL_RUNTIME_OMP &&
                              (std::getenv("FLASHGRAD_ONEDNN") == nullptr || *std::getenv("FLASHGRAD_ONEDNN") != '0');
  return enabled;
}

inline const dnnl::engine& engine() {
  static const auto* const instance = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *instance;
}

inline Type type_of(DType dtype) { return dtype == bfloat16 ? Type::bf16 : Type::f32; }

/// Scratch memory comes from our allocator, which keeps it between calls.
inline dnnl::primitive_attr attributes() {
  dnnl::primitive_attr made;
  made.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return made;
}

/// A primitive with its arguments' layouts.
class Step {
 public:
  Step() = default;
  Step(const dnnl::primitive_desc_base& description, std::initializer_list<int> arguments)
      : primitive_(description.get()), order_(arguments), scratch_bytes_(description.scratchpad_desc().get_size()) {
    if (scratch_bytes_ > 0) order_.push_back(DNNL_ARG_SCRATCHPAD);
    for (const int argument : order_) {
      const Layout layout = argument == DNNL_ARG_SCRATCHPAD ? description.scratchpad_desc()
                                                            : description.query_md(dnnl::query::exec_arg_md, argument);
      memories_.emplace(argument, dnnl::memory(layout, engine(), DNNL_MEMORY_NONE));
    }
  }

  /// One address for each argument.
  void operator()(std::initializer_list<const void*> addresses) const {
    thread_local const dnnl::stream stream(engine());
    const Buffer scratch(Device::cpu, scratch_bytes_);
    for (size_t i = 0; i < order_.size(); ++i) {
      const void* address = i < addresses.size() ? addresses.begin()[i] : scratch.data();
      memories_.at(order_[i]).set_data_handle(const_cast<void*>(address));
    }
    primitive_.execute(stream, memories_);
  }

 private:
  dnnl::primitive primitive_;
  std::vector<int> order_;
  size_t scratch_bytes_ = 0;
  std::unordered_map<int, dnnl::memory> memories_;
};

/// This thread's plan for `key`, or null if oneDNN has none. It stays valid until the thread asks for another.
template <class Plan, class Key, class Make>
const Plan* cached(const Key& key, Make make) {
  thread_local std::map<Key, std::optional<Plan>> plans;
  if (plans.size() > 512) plans.clear();
  const auto [place, is_new] = plans.try_emplace(key);
  if (is_new) {
    try {
      // oneDNN crashes if it gets no memory for the code that it generates.
      if (!address_space_fits(size_t{32} << 20)) throw dnnl::error(dnnl_out_of_memory, "no address space for its code");
      place->second = make();
    } catch (const dnnl::error& error) {
      if (error.status != dnnl_out_of_memory) return nullptr;
      plans.erase(place);
      throw std::bad_alloc();
    }
  }
  return place->second ? &*place->second : nullptr;
}

}  // namespace flashgrad::detail::cpu::onednn
