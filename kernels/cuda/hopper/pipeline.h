// The division of labour in a Hopper block. One warpgroup, the producer, only starts loads, and gives its registers to
// the two others, the consumers, which compute. Each side walks the same tiles, and they meet at channels.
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

/// The barriers of a ring of buffers. Each side counts its turns, and turn t uses buffer t % Buffers.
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
  FG_DEVICE Barrier& reserve(unsigned turn, int bytes) {
    await_free(turn);
    return expect(turn, bytes);
  }
  /// The two halves of `reserve`. What the leader itself writes between them arrives with the loads.
  FG_DEVICE void await_free(unsigned turn) { barrier_wait(free_[turn % Buffers], turn / Buffers + 1); }
  FG_DEVICE Barrier& expect(unsigned turn, int bytes) {
    barrier_expect(full_[turn % Buffers], bytes);
    return full_[turn % Buffers];
  }

  FG_DEVICE void await(unsigned turn) { barrier_wait(full_[turn % Buffers], turn / Buffers); }

  /// A consumer has waited for its last product that reads the buffer.
  FG_DEVICE void release(unsigned turn) {
    if (is_leader()) barrier_arrive(free_[turn % Buffers]);
  }

 private:
  Barrier full_[Buffers];
  Barrier free_[Buffers];
};

// Named barriers: one within each consumer, and one at which each waits for its turn.
FG_DEVICE void sync_consumer(int consumer) { sync_named(2 + consumer, warpgroup_size); }
FG_DEVICE void await_turn(int consumer) { sync_named(4 + consumer, consumer_threads); }
FG_DEVICE void pass_turn(int consumer) { arrive_named(5 - consumer, consumer_threads); }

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
