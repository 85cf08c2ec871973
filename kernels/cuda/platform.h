// Kernel source has three compilers: nvcc, NVRTC and the host compiler of the tests' emulator. So device code reaches
// the hardware only through ptx.h, and host code only through driver.h; the emulator supplies its own version of both.
// Headers that NVRTC compiles include nothing from the standard library or the toolkit.
#pragma once

#include "../portable/scalar.h"

namespace flashgrad::detail::cuda {

/// A kernel is a trivially copyable struct: its members are the arguments, and `FG_DEVICE void operator()() const` is
/// one thread's work. It derives from this for its block size, and for the blocks that must fit on an SM.
template <int Threads, int MinBlocks = 1>
struct KernelOf {
  static constexpr int threads = Threads;
  static constexpr int min_blocks = MinBlocks;
};

/// Neighbouring elements that are aligned so that one access moves them, or one for each 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Aligned {
  T at[N];
};

/// TMA's description of a tensor. Filled by `driver::tensor_map`.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

/// A barrier in shared memory that counts arrivals and copied bytes, in phases (Hopper's mbarrier).
struct Barrier {
  uint64_t opaque;
};

inline constexpr int warp_size = 32;
inline constexpr float log2_e = 1.4426950408889634F;

}  // namespace flashgrad::detail::cuda

#ifdef FLASHGRAD_PTX_HEADER
#include FLASHGRAD_PTX_HEADER
#else
#include "ptx.h"
// It builds on ptx.h.
#include "hopper_ptx.h"
#endif
