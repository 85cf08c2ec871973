// What the environment chooses. docs/testing.md lists the variables.
#pragma once

#include "cuda/driver.h"

namespace flashgrad::detail::emulator {

/// The modelled GPU. Tests of the emulator assign to it.
cuda::driver::Properties& gpu();
/// `capability` is "7.5", "8.6" or "9.0".
cuda::driver::Properties gpu_of(const std::string& capability);

unsigned thread_order_seed();
/// False stands for a machine without NVRTC.
bool has_compiler();

}  // namespace flashgrad::detail::emulator
