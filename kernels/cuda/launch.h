#pragma once

#include <type_traits>

#include "driver.h"
#include "platform.h"

namespace flashgrad::detail::cuda {

/// Launches `blocks` blocks of a kernel that was compiled ahead of time. With 0 blocks it does nothing.
template <class Kernel>
void launch(const char* name, int64_t blocks, const Kernel& kernel, size_t shared_bytes = 0,
            int threads = Kernel::threads) {
  static_assert(std::is_trivially_copyable_v<Kernel>);
  static_assert(sizeof(Kernel) <= 4096, "older drivers take 4 KB of arguments");
  if (blocks == 0) return;
  driver::launch({reinterpret_cast<const void*>(&entry<Kernel>)}, {name, blocks, threads, shared_bytes}, &kernel,
                 sizeof kernel);
}

}  // namespace flashgrad::detail::cuda
