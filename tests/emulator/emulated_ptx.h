// kernels/cuda/ptx.h and hopper_ptx.h for the host compiler. Those headers say what each wrapper does. A new
// instruction needs a wrapper there and a model here.
//
// The Hopper model was calibrated against hardware with a stand-alone attention kernel, of which only the wrappers were
// swapped. At lengths 7, 256, 333 and 897, head sizes 64 and 128, and with full, causal, ALiBi and soft-capped
// attention, the output and gradients are within 2.8e-3 of float64 (relative, Frobenius norm), where an H200 gives
// 2.7e-3. The models of mma.sync, ldmatrix and cp.async have no such calibration, but the kernels that use them pass
// the same attention cases in the emulator and on an H100.
#pragma once

#include "machine.h"

#define FG_DEVICE inline
#define FG_DEVICE_CALL inline

#define FG_EXPORT_KERNEL(symbol, ...)                                         \
  extern "C" [[gnu::visibility("default")]] void symbol(const void* kernel) { \
    ::flashgrad::detail::cuda::entry<__VA_ARGS__>(kernel);                    \
  }

namespace flashgrad::detail::cuda {

template <class Kernel>
void entry(const void* kernel) {
  if (emulator::running.threads > Kernel::threads) emulator::fault("more threads than the kernel's launch bound");
  (*static_cast<const Kernel*>(kernel))();
}

inline int thread_index() { return emulator::running.thread; }
inline int block_index() { return emulator::running.block; }
inline int block_count() { return emulator::running.blocks; }

template <class T>
T& shared_memory() {
  return *reinterpret_cast<T*>(emulator::running.shared);
}
using emulator::shared_address;

using emulator::sync_block;
using emulator::sync_warp;

template <class T>
T shuffle(T value, int lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  if constexpr (sizeof(T) == 8) {
    return bit_cast<T>(emulator::shuffle(bit_cast<uint64_t>(value), lane));
  } else {
    return bit_cast<T>(static_cast<uint32_t>(emulator::shuffle(bit_cast<uint32_t>(value), lane)));
  }
}
template <class T>
T shuffle_xor(T value, int lane_mask) {
  return shuffle(value, thread_index() ^ lane_mask);
}
using emulator::ballot;
inline int count_bits(uint32_t bits) { return __builtin_popcount(bits); }

template <class T>
T checked_add(T* to, T value) {
  emulator::check_atomic(to, sizeof value);
  const T old = *to;
  *to = old + value;
  return old;
}
inline float atomic_add(float* to, float value) { return checked_add(to, value); }
inline double atomic_add(double* to, double value) { return checked_add(to, value); }
inline int atomic_add(int* to, int value) { return checked_add(to, value); }
inline int64_t atomic_add(int64_t* to, int64_t value) { return checked_add(to, value); }
inline unsigned atomic_increment(unsigned* to, unsigned last) { return checked_add(to, *to >= last ? 0 - *to : 1); }
inline int atomic_compare_swap(int* to, int expected, int value) {
  emulator::check_atomic(to, sizeof value);
  const int old = *to;
  if (old == expected) *to = value;
  return old;
}
inline void fence_device() {}

inline float flush_to_zero(float x) { return __builtin_fabsf(x) < __FLT_MIN__ ? __builtin_copysignf(0, x) : x; }
inline float fast_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline float fast_reciprocal(float x) { return flush_to_zero(1 / flush_to_zero(x)); }
/// Keeps only the 11 bits that the instruction promises.
inline float fast_tanh(float x) {
  return x != x ? x : bit_cast<float>((bit_cast<uint32_t>(__builtin_tanhf(x)) + 0x800U) & ~0xFFFU);
}

template <class Half>
uint32_t pack_pair(float low, float high) {
  return Half(low).bits | static_cast<uint32_t>(Half(high).bits) << 16;
}

using emulator::copy_async;
using emulator::copy_async_commit;
template <int Pending>
void copy_async_wait() {
  emulator::copy_async_wait(Pending);
}

inline void load_matrices(uint32_t (&r)[4], const void* row, int offset = 0) {
  emulator::load_matrices(r, static_cast<const char*>(row) + offset, false);
}
inline void load_matrices_transposed(uint32_t (&r)[4], const void* row, int offset = 0) {
  emulator::load_matrices(r, static_cast<const char*>(row) + offset, true);
}
template <class Half>
void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma(half_dtype<Half>, d, a, b0, b1);
}
using emulator::mma_depth_8;

inline constexpr bool hopper_target = true;

using emulator::barrier_init;
using emulator::barrier_wait;
inline void barrier_arrive(Barrier& barrier) { emulator::barrier_arrive(barrier, 0); }
inline void barrier_expect(Barrier& barrier, int bytes) { emulator::barrier_arrive(barrier, bytes); }
inline void sync_named(int id, int threads) { emulator::named_barrier(id, threads, true); }
inline void arrive_named(int id, int threads) { emulator::named_barrier(id, threads, false); }
inline void fence_async_proxy() { emulator::require_hopper("fence.proxy.async"); }
template <int Count>
void release_registers() {
  emulator::require_hopper("setmaxnreg");
}
template <int Count>
void claim_registers() {
  emulator::require_hopper("setmaxnreg");
}

using emulator::bulk_commit;
using emulator::bulk_load;
template <int Pending = 0>
void bulk_wait_read() {
  emulator::bulk_wait_read(Pending);
}
using emulator::tensor_load;
using emulator::tensor_store;
inline void tensor_prefetch(const TensorMap& /*map*/, int /*column*/, int /*row*/, int /*head*/, int /*batch*/) {
  emulator::require_hopper("a tensor prefetch");
}

inline void add_four(Aligned<float, 4>& to, const Aligned<float, 4>& terms) {
  emulator::require_hopper("red.v4");
  emulator::check_atomic(&to, sizeof to);
  for (int i = 0; i < 4; ++i) to.at[i] += terms.at[i];
}

using emulator::store_matrices;
using emulator::wgmma_commit;
using emulator::wgmma_fence;
template <int Pending>
void wgmma_wait() {
  emulator::wgmma_wait(Pending);
}
inline void pin(float& /*value*/) {}
inline void pin(uint32_t& /*value*/) {}
template <class Half, bool DownA, bool DownB, int N>
void wgmma(float (&d)[N], uint64_t a, uint64_t b, bool add) {
  emulator::wgmma({2 * N, a, b, DownA, DownB, add, half_dtype<Half>}, d, nullptr);
}
template <class Half, bool DownB, int N>
void wgmma(float (&d)[N], const uint32_t (&a)[4], uint64_t b, bool add) {
  emulator::wgmma({2 * N, 0, b, false, DownB, add, half_dtype<Half>}, d, a);
}

}  // namespace flashgrad::detail::cuda
