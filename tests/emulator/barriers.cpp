// Hopper's barriers in shared memory, and named barriers.
#include "barriers.h"

#include <map>

#include "block.h"

namespace flashgrad::detail::emulator {
namespace {

struct Phases {
  int arrivals = 0;  ///< that each phase needs
  int missing_arrivals = 0;
  int missing_bytes = 0;
  uint32_t current = 0;
  std::vector<std::pair<int, std::function<void()>>> copies;
  Waiters waiters;

  bool advance_if_complete() {
    if (missing_arrivals != 0 || missing_bytes != 0) return false;
    ++current;
    missing_arrivals = arrivals;
    waiters.wake_all();
    return true;
  }

  void land_copies() {
    for (const auto& [bytes, copy] : copies) {
      copy();
      missing_bytes -= bytes;
    }
    copies.clear();
    advance_if_complete();
  }
};

using Barriers = std::map<const cuda::Barrier*, Phases>;

Phases& phases_of(const cuda::Barrier& barrier) {
  const auto found = block_state<Barriers>().find(&barrier);
  if (found == block_state<Barriers>().end()) fault("mbarrier: used before it is initialised");
  return found->second;
}

void check_nothing_in_flight() {
  for (const auto& [barrier, phases] : block_state<Barriers>()) {
    if (!phases.copies.empty()) fault("the block ends with a load that nobody has waited for");
  }
}

struct NamedBarrier {
  int threads = 0;
  int arrived = 0;
  Waiters waiters;
};

}  // namespace

void barrier_init(cuda::Barrier& barrier, int arrivals) {
  require_hopper("mbarrier");
  require_shared(&barrier, 8, 8, "mbarrier");
  if (block_state<Barriers>().empty()) at_block_exit(check_nothing_in_flight);
  block_state<Barriers>()[&barrier] = {.arrivals = arrivals, .missing_arrivals = arrivals};
}

void barrier_arrive(cuda::Barrier& barrier, int expected_bytes) {
  Phases& phases = phases_of(barrier);
  if (phases.missing_arrivals == 0) fault("mbarrier: more arrivals than the phase expects");
  phases.missing_bytes += expected_bytes;
  --phases.missing_arrivals;
  // Whoever was waiting may go first, and so overwrite a buffer that this thread has released too early.
  if (phases.advance_if_complete()) yield();
}

void barrier_wait(cuda::Barrier& barrier, uint32_t phase) {
  Phases& phases = phases_of(barrier);
  while ((phases.current ^ phase) % 2 == 0) {
    phases.copies.empty() ? phases.waiters.join("an mbarrier") : phases.land_copies();
  }
}

void land_when_waited_for(cuda::Barrier& barrier, int bytes, std::function<void()> copy) {
  Phases& phases = phases_of(barrier);
  phases.copies.emplace_back(bytes, std::move(copy));
  phases.waiters.wake_all();
}

void named_barrier(int id, int threads, bool waits) {
  require_hopper("a named barrier");
  if (id < 1 || id > 15 || threads % lanes != 0) fault("a named barrier needs an id from 1 to 15, and whole warps");
  sync_warp();  // the hardware counts warps
  NamedBarrier& barrier = block_state<std::array<NamedBarrier, 16>>()[id];
  if (barrier.arrived > 0 && barrier.threads != threads) fault("warps disagree on the size of a named barrier");
  barrier.threads = threads;
  if (++barrier.arrived == threads) {
    barrier.arrived = 0;
    barrier.waiters.wake_all();
    yield();
  } else if (waits) {
    barrier.waiters.join("a named barrier");
  }
}

}  // namespace flashgrad::detail::emulator
