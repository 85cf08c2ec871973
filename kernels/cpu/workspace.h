#pragma once

#include <optional>

#include "../runtime/runtime.h"

namespace flashgrad::detail::cpu {

/// Uninitialised memory for one thread's share of a kernel. A small one lies on the stack, since the threads of a
/// kernel that takes microseconds would otherwise contend for the allocator's lock.
template <class T>
class Workspace {
 public:
  explicit Workspace(int64_t count) {
    if (count > small_count) data_ = large_.emplace(Device::cpu, count * sizeof(T)).template data<T>();
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  T* data() const { return data_; }

 private:
  static constexpr int64_t small_count = 16384 / sizeof(T);

  alignas(64) T small_[small_count];
  std::optional<Buffer> large_;
  T* data_ = small_;
};

}  // namespace flashgrad::detail::cpu
