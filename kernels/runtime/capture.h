// The host's side of a step that is being recorded as a CUDA graph. A replay runs no host code, so whatever the host
// did during the recording and must do again (advance a generator, count a step, bump a version) registers here.
//
// The host stays the owner of counters. Random keys, step counts and learning rates are read from a small device
// buffer, which the host refills before each replay with one asynchronous copy. If the device advanced them, saving a
// checkpoint or changing the rate would need a synchronisation, and the CPU a second code path.
#pragma once

#include <cstring>
#include <functional>
#include <memory>

#include "../device.h"
#include "../portable/scalar.h"

namespace flashgrad::detail {

class Capture {
 public:
  virtual ~Capture() = default;

  uint64_t id = 0;            ///< above 0, and never used twice
  bool only_watches = false;  ///< nothing is recorded: the step really runs, and so may do anything
  int64_t host_calls = 0;     ///< how often a watched step has done what a recording could not

  /// Keeps memory that was allocated before the recording alive for as long as the graph.
  virtual void keep(std::shared_ptr<void> memory) = 0;
  /// Runs `effect` before each replay but the first, in the order of registration. The caller runs it for the first.
  virtual void on_replay(std::function<void()> effect) = 0;
  /// Device memory that holds `first` for the first replay, and what `refill` writes for each later one.
  virtual const void* live_slot(const void* first, size_t bytes, std::function<void(void*)> refill) = 0;
  /// Replays only while `holds` does; otherwise the step is recorded again. It is asked before any effect runs.
  virtual void valid_while(std::function<bool()> holds) = 0;
};

/// This thread's recording, or null.
Capture*& active_capture();
/// Whether this thread's kernels go into a graph, and do not run.
inline bool is_recording() { return active_capture() != nullptr && !active_capture()->only_watches; }

/// Runs `effect` now, and again for each replay if a step is being recorded.
template <class Effect>
void now_and_on_replay(Effect effect) {
  effect();
  if (Capture* capture = active_capture()) capture->on_replay(std::move(effect));
}

/// A kernel argument that `compute` gives now, and again for each replay.
template <class Compute, class T = std::invoke_result_t<Compute>>
Live<T> live(Compute compute) {
  Live<T> result{compute()};
  if (Capture* capture = active_capture()) {
    const auto refill = [compute](void* slot) mutable {
      const T value = compute();
      std::memcpy(slot, &value, sizeof value);
    };
    result.replayed = static_cast<const T*>(capture->live_slot(&result.value, sizeof(T), refill));
  }
  return result;
}

/// Counts something that a replay could not do, such as reading a number that changes from step to step.
inline void note_host_call() {
  if (Capture* capture = active_capture()) ++capture->host_calls;
}

/// Throws, naming `op`, if a step is being recorded.
void check_not_capturing(const char* op);

}  // namespace flashgrad::detail
