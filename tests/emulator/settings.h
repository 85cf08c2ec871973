// The emulator's environment variables, with their defaults:
//   FLASHGRAD_EMULATED_CARD=9.0    or 7.5 or 8.6: the instructions, and 227, 64 or 99 KiB of shared memory
//   FLASHGRAD_EMULATED_SEED=1      the order in which blocks, warps and lanes run
//   FLASHGRAD_EMULATED_COMPILER=1  0 stands for a machine without NVRTC
//   FLASHGRAD_EMULATED_CACHING=0   1 turns the caching allocator on, which hides the ends of tensors
// FLASHGRAD_EMULATED=1 tells the tests to use small sizes, and that none may be skipped.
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
