// What kernels see of the emulator. Kernels that are compiled at run time include it, so it needs no standard header.
#pragma once

#include "portable/scalar.h"

namespace flashgrad::detail::cuda {
struct Barrier;
struct TensorMap;
}  // namespace flashgrad::detail::cuda

#pragma GCC visibility push(default)
namespace flashgrad::detail::emulator {

/// The thread that is running. Only one ever is.
struct Running {
  int thread;
  int threads;
  int block;
  int blocks;
  unsigned char* shared;
};
extern Running running;

/// Abandons the kernel. Its launch throws `problem`, with the kernel, the block and the thread.
[[noreturn]] void fault(const char* problem);

uint32_t shared_address(const void* pointer);
void check_atomic(const void* pointer, int bytes);

void sync_block();
void sync_warp();
uint64_t shuffle(uint64_t value, int lane);
uint32_t ballot(bool vote);

void copy_async(void* shared, const void* global, bool valid);
void copy_async_commit();
void copy_async_wait(int pending);
void load_matrices(uint32_t* registers, const void* row, bool transposed);
void mma(DType dtype, float* d, const uint32_t* a, uint32_t b0, uint32_t b1);
void mma_depth_8(float* d, uint32_t a0, uint32_t a1, uint32_t b);
void store_matrices(void* row, const uint32_t (&registers)[4]);

void require_hopper(const char* instruction);
void barrier_init(cuda::Barrier& barrier, int arrivals);
void barrier_arrive(cuda::Barrier& barrier, int expected_bytes);
void barrier_wait(cuda::Barrier& barrier, uint32_t phase);
void named_barrier(int id, int threads, bool waits);

void tensor_load(void* to, const cuda::TensorMap& map, int column, int row, int head, int batch, cuda::Barrier& done);
void tensor_store(const void* from, const cuda::TensorMap& map, int column, int row, int head, int batch);
void bulk_load(void* to, const void* from, int bytes, cuda::Barrier& done);
void bulk_commit();
void bulk_wait_read(int pending);

/// What all threads of a warpgroup give a wgmma alike.
struct WgmmaForm {
  int columns;
  uint64_t a;  ///< 0 for a left operand in registers
  uint64_t b;
  bool down_a, down_b, add;
  DType dtype;

  bool operator==(const WgmmaForm&) const = default;
};
void wgmma(const WgmmaForm& form, float* d, const uint32_t* a);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace flashgrad::detail::emulator
#pragma GCC visibility pop
