// What kernels see of the emulator. Kernels that are compiled at run time include it, so it needs no standard header.
#pragma once

#include "portable/scalar.h"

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
void mma(float* d, const uint32_t* a, uint32_t b0, uint32_t b1);

}  // namespace flashgrad::detail::emulator
#pragma GCC visibility pop
