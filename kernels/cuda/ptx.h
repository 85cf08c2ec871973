// Every CUDA built-in and PTX instruction that the kernels use, one thin wrapper each. Include platform.h, not this.
#pragma once

#define FG_DEVICE __device__ __forceinline__
/// For a long function that a kernel calls from many places.
#define FG_DEVICE_CALL __device__ __noinline__

/// Gives a kernel type an unmangled entry point, for source that is compiled at run time.
#define FG_EXPORT_KERNEL(symbol, ...)                                                                 \
  extern "C" __global__ __launch_bounds__(__VA_ARGS__::threads, __VA_ARGS__::min_blocks) void symbol( \
      const __grid_constant__ __VA_ARGS__ kernel) {                                                   \
    ::flashgrad::detail::cuda::await_earlier_kernels();                                               \
    kernel();                                                                                         \
  }

namespace flashgrad::detail::cuda {

/// Programmatic dependent launch: from compute capability 9.0 on, a kernel is started while the one before it ends,
/// which hides the launch latency. So each begins by waiting for that one, and then lets the next be started.
FG_DEVICE void await_earlier_kernels() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

template <class Kernel>
__global__ __launch_bounds__(Kernel::threads, Kernel::min_blocks) void entry(const __grid_constant__ Kernel kernel) {
  await_earlier_kernels();
  kernel();
}

// Grids and blocks have one dimension, which holds 2^31 - 1 blocks where the others hold 65,535.
FG_DEVICE int thread_index() { return threadIdx.x; }
FG_DEVICE int block_index() { return blockIdx.x; }
FG_DEVICE int block_count() { return gridDim.x; }

/// The block's shared memory, whose size is given at launch.
template <class T>
FG_DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  return *reinterpret_cast<T*>(shared_bytes);
}
FG_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

FG_DEVICE void sync_block() { __syncthreads(); }
FG_DEVICE void sync_warp() { __syncwarp(); }

// All 32 lanes take part. T has 4 or 8 bytes.
template <class T>
FG_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}
template <class T>
FG_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(~0U, value, lane_mask);
}
FG_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }
FG_DEVICE int count_bits(uint32_t bits) { return __popc(bits); }

// Atomics work on global and shared memory, and return the old value.
FG_DEVICE float atomic_add(float* to, float value) { return atomicAdd(to, value); }
FG_DEVICE double atomic_add(double* to, double value) { return atomicAdd(to, value); }
FG_DEVICE int atomic_add(int* to, int value) { return atomicAdd(to, value); }
FG_DEVICE int64_t atomic_add(int64_t* to, int64_t value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(to), static_cast<unsigned long long>(value));
}
/// Adds 1, but goes from `last` to 0.
FG_DEVICE unsigned atomic_increment(unsigned* to, unsigned last) { return atomicInc(to, last); }
FG_DEVICE int atomic_compare_swap(int* to, int expected, int value) { return atomicCAS(to, expected, value); }
/// Other blocks see this thread's earlier accesses to memory before its later ones.
FG_DEVICE void fence_device() { __threadfence(); }

FG_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FG_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
/// Relative error up to 2^-11.
FG_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Two 16-bit values in a register; `low` is the one at the lower address.
template <class Half>
FG_DEVICE uint32_t pack_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint32_t pair;
  if constexpr (same_type<Half, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return Half(low).bits | static_cast<uint32_t>(Half(high).bits) << 16;
#endif
}

/// Four 8 x 8 matrices of 16-bit values. For lane l, `row` plus `offset` bytes is row l % 8 of matrix l / 8. A constant
/// offset ends up inside the instruction; added outside, each sum would be kept in a register of its own.
FG_DEVICE void load_matrices(uint32_t (&r)[4], const void* row, int offset = 0) {
  asm volatile("{.reg .b32 at; add.s32 at, %4, %5; ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [at];}"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row)), "r"(offset)
               : "memory");
}
FG_DEVICE void load_matrices_transposed(uint32_t (&r)[4], const void* row, int offset = 0) {
  asm volatile("{.reg .b32 at; add.s32 at, %4, %5; ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [at];}"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row)), "r"(offset)
               : "memory");
}

/// d (16 x 8, float32) += a (16 x 8) b (8 x 8) in float16, across a warp.
FG_DEVICE void mma_depth_8(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a0), "r"(a1), "r"(b));
}

// ---- Compute capability 8.0 and up ----

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define FG_AMPERE_ASM(...) __trap()
#else
#define FG_AMPERE_ASM(...) asm volatile(__VA_ARGS__)
#endif

/// Starts a copy of 16 aligned bytes from global to shared memory; without `valid`, it writes zeros and reads nothing.
FG_DEVICE void copy_async(void* shared, const void* global, bool valid) {
  FG_AMPERE_ASM("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
                "r"(valid ? 16 : 0)
                : "memory");
}
FG_DEVICE void copy_async_commit() { FG_AMPERE_ASM("cp.async.commit_group;" ::: "memory"); }
/// Returns once no more than `Pending` of this thread's committed groups are unfinished.
template <int Pending>
FG_DEVICE void copy_async_wait() {
  FG_AMPERE_ASM("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Emits an instruction with the operand types of `Half`, which go between `before` and the rest of the statement.
#define FG_FOR_HALF(ASM, before, ...)        \
  if constexpr (same_type<Half, BFloat16>) { \
    ASM(before "bf16.bf16" __VA_ARGS__);     \
  } else {                                   \
    ASM(before "f16.f16" __VA_ARGS__);       \
  }

/// d (16 x 8, float32) += a (16 x 16) b (16 x 8), across a warp.
template <class Half>
FG_DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  // clang-format off
  FG_FOR_HALF(FG_AMPERE_ASM, "mma.sync.aligned.m16n8k16.row.col.f32.",
              ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
              : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  // clang-format on
}

}  // namespace flashgrad::detail::cuda
