// CUDA's built-ins, for users' kernels. Include it after emulated_ptx.h.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier): they are CUDA's
#define __device__
#define __forceinline__ inline
// Blocks run one at a time and on one of the host's threads, so they can all have the same memory. As thread-local
// variables, these lie together and apart from all else, where the emulator can poison them before each block.
#define __shared__ thread_local
extern "C" {
[[gnu::visibility("default"), gnu::weak]] thread_local char flashgrad_shared_anchor;
}

namespace flashgrad_user {

struct Index3 {
  unsigned x, y, z;
};
#define FG_RUNNING(field, rest) \
  ::flashgrad_user::Index3 { static_cast<unsigned>(::flashgrad::detail::emulator::running.field), rest, rest }
#define threadIdx (FG_RUNNING(thread, 0))
#define blockIdx (FG_RUNNING(block, 0))
#define blockDim (FG_RUNNING(threads, 1))
#define gridDim (FG_RUNNING(blocks, 1))
inline constexpr int warpSize = 32;

inline void __syncthreads() { flashgrad::detail::cuda::sync_block(); }
inline void __syncwarp() { flashgrad::detail::cuda::sync_warp(); }

template <class Value>
Value __shfl_sync(unsigned mask, Value value, int lane) {
  if (mask != ~0U) flashgrad::detail::emulator::fault("the emulator shuffles only among all 32 lanes");
  return flashgrad::detail::cuda::shuffle(value, lane);
}
template <class Value>
Value __shfl_xor_sync(unsigned mask, Value value, int bits) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x) ^ bits);
}
template <class Value>
Value __shfl_down_sync(unsigned mask, Value value, int distance) {
  const auto lane = static_cast<int>(threadIdx.x % 32);
  return __shfl_sync(mask, value, lane + distance < 32 ? lane + distance : lane);
}
template <class Value, class Term>
Value atomicAdd(Value* to, Term term) {
  const Value old = *to;
  *to = old + static_cast<Value>(term);
  return old;
}

template <class A, class B>
auto min(A a, B b) {
  return a < b ? a : b;
}
template <class A, class B>
auto max(A a, B b) {
  return a > b ? a : b;
}
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float __expf(float x) { return __builtin_expf(x); }

extern "C" {
float expf(float), exp2f(float), logf(float), sqrtf(float), tanhf(float), fabsf(float);
float fmaxf(float, float), fminf(float, float);
double fabs(double), fmax(double, double), fmin(double, double);
}

}  // namespace flashgrad_user
// NOLINTEND(bugprone-reserved-identifier)
