// The two generations of mma.sync tensor cores behind one interface, so that one kernel source serves both.
#pragma once

#include "platform.h"

namespace flashgrad::detail::cuda {

/// Compute capability 8.0 and up.
template <class Element>
struct Ampere {
  using Half = Element;
  static constexpr bool is_turing = false;

  /// d (16 x 8) += a (16 x 16) b (16 x 8)
  FG_DEVICE static void multiply_add(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    mma<Half>(d, a, b0, b1);
  }

  /// 16 bytes go from global to shared memory, or without `valid`, zeros do.
  FG_DEVICE static void start_copy(void* shared, const void* global, bool valid) { copy_async(shared, global, valid); }
  FG_DEVICE static void commit_copies() { copy_async_commit(); }
  FG_DEVICE static void await_copies() { copy_async_wait<0>(); }
};

/// Compute capability 7.5, such as the T4: only float16, matmuls half as deep, and copies through registers. Later
/// GPUs run it too.
struct Turing {
  using Half = Float16;
  static constexpr bool is_turing = true;

  FG_DEVICE static void multiply_add(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    mma_depth_8(d, a[0], a[1], b0);
    mma_depth_8(d, a[2], a[3], b1);
  }

  FG_DEVICE static void start_copy(void* shared, const void* global, bool valid) {
    using Bytes = Aligned<uint32_t, 4>;
    Bytes bytes = {};
    if (valid) bytes = *static_cast<const Bytes*>(global);
    *static_cast<Bytes*>(shared) = bytes;
  }
  FG_DEVICE static void commit_copies() {}
  FG_DEVICE static void await_copies() {}
};

}  // namespace flashgrad::detail::cuda
