// The two ways in which a CapturedStep runs its function: eagerly while it is observed, and into a CUDA graph.
//
// Random keys, step counts and learning rates are "live" values: kernels read them from a small device buffer, which
// the host refills with one asynchronous copy before each replay. If the device advanced them, saving a checkpoint or
// changing the rate would need a synchronisation, and the CPU would need a second code path.
#pragma once

#include <set>

#include "../kernels/runtime/capture.h"
#include "../kernels/runtime/graph.h"
#include "../tensor/impl.h"
#include "function.h"

namespace flashgrad::detail {

using StepFunction = std::function<Tensor(const Tensors&)>;

/// What a run of a step did on the host.
struct HostTrace {
  std::set<std::shared_ptr<Storage>> touched;  ///< the storages that it used but did not allocate
  std::vector<std::function<bool()>> conditions;
  std::vector<std::function<void()>> effects;  ///< these also refill `live`
  std::vector<char> live;                      ///< the values of its live slots
  bool needed_host = false;

  bool conditions_hold() const;
};

/// Runs the step eagerly, and fills all of `trace` except `effects`.
Tensor run_watched(const StepFunction& step, const Tensors& arguments, HostTrace& trace);

class Recording {
 public:
  /// Captures the step, with `arguments` as the graph's input buffers, and launches it once. `warm_up` is from an eager
  /// run.
  Recording(const StepFunction& step, Tensors arguments, const HostTrace& warm_up);

  const HostTrace& trace() const { return trace_; }
  /// Each replay overwrites it.
  const Tensor& result() const { return result_; }

  void replay(const Tensors& arguments);
  /// Runs the step eagerly, and throws if a replay from the same state gives different results.
  Tensor run_and_compare(const StepFunction& step, const Tensors& arguments);

 private:
  void load(const Tensors& arguments) const;
  void launch(const std::vector<char>& live);
  uint64_t sum_of_versions() const;

  Tensors arguments_;
  HostTrace trace_;
  Buffer live_;
  Tensor result_;
  std::unique_ptr<Graph> graph_;

  uint64_t versions_at_last_call_ = 0;
  bool differed_at_last_call_ = false;
};

}  // namespace flashgrad::detail
