// Warp specialisation in a Hopper block. One warpgroup, the producer, only starts TMA loads, and gives its registers to
// the two others, the consumers, which compute. Both sides walk the same tiles, and synchronise through channels.
#pragma once

#include "tile.h"

namespace flashgrad::detail::cuda {

inline constexpr int consumers = 2;
inline constexpr int consumer_threads = consumers * warpgroup_size;
using HopperKernel = KernelOf<warpgroup_size + consumer_threads>;

/// -1 for the producer. Whole warps call it: the shuffle tells the compiler that all lanes get the same value.
FG_DEVICE int consumer_index() { return shuffle(thread_index() / warpgroup_size, 0) - 1; }
/// The thread that acts for its warpgroup.
FG_DEVICE bool is_leader() { return thread_in_warpgroup() == 0; }

/// The full and free barriers of a ring of buffers. Each side counts its iterations, and iteration `iter` uses the
/// buffer iter % Buffers.
template <unsigned Buffers, int Readers = consumers>
class Channel {
 public:
  FG_DEVICE void init() {
    FG_UNROLL
    for (unsigned i = 0; i < Buffers; ++i) {
      barrier_init(full_[i], 1);
      barrier_init(free_[i], Readers);
    }
  }

  /// The producer's leader waits for the buffer, and gets the barrier for loads of `bytes` in all.
  FG_DEVICE Barrier& reserve(unsigned iter, int bytes) {
    await_free(iter);
    return expect(iter, bytes);
  }
  /// The two halves of `reserve`. What the leader itself writes between them arrives with the loads.
  FG_DEVICE void await_free(unsigned iter) { barrier_wait(free_[iter % Buffers], iter / Buffers + 1); }
  FG_DEVICE Barrier& expect(unsigned iter, int bytes) {
    barrier_expect(full_[iter % Buffers], bytes);
    return full_[iter % Buffers];
  }

  FG_DEVICE void await(unsigned iter) { barrier_wait(full_[iter % Buffers], iter / Buffers); }

  /// A consumer calls this once it has waited for its last matmul that reads the buffer.
  FG_DEVICE void release(unsigned iter) {
    if (is_leader()) barrier_arrive(free_[iter % Buffers]);
  }

 private:
  Barrier full_[Buffers];
  Barrier free_[Buffers];
};

// Named barriers: one within each consumer, and a pair for ping-pong scheduling, in which each consumer waits for the
// other's signal before it starts its matmuls.
FG_DEVICE void sync_consumer(int consumer) { sync_named(2 + consumer, warpgroup_size); }
FG_DEVICE void ping_pong_wait(int consumer) { sync_named(4 + consumer, consumer_threads); }
FG_DEVICE void ping_pong_signal(int consumer) { arrive_named(5 - consumer, consumer_threads); }

/// Runs `kernel.produce` on the producer's first `producer_lanes` threads, and `kernel.consume` on each consumer.
template <class Kernel>
FG_DEVICE void run_roles(const Kernel& kernel, int producer_lanes) {
  // Each thread starts with 168 registers.
  constexpr int producer_registers = 40;
  constexpr int consumer_registers = (3 * 168 - producer_registers) / consumers;

  auto& shared = shared_memory<typename Kernel::Shared>();
  if (thread_index() == 0) {
    shared.init();
    fence_async_proxy();
  }
  sync_block();
  if (consumer_index() < 0) {
    release_registers<producer_registers>();
    if (thread_index() < producer_lanes) kernel.produce(shared);
  } else {
    claim_registers<consumer_registers>();
    kernel.consume(shared, consumer_index());
  }
}

}  // namespace flashgrad::detail::cuda
