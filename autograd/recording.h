// The two ways in which a captured step runs its function: for real while it is watched, and into a graph.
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
  std::set<std::shared_ptr<Storage>> touched;  ///< of the memory that it did not allocate itself
  std::vector<std::function<bool()>> conditions;
  std::vector<std::function<void()>> effects;  ///< these also refill `live`
  std::vector<char> live;                      ///< the values of its live slots
  bool needed_host = false;

  bool conditions_hold() const;
};

/// Runs the step for real, and fills `trace`, but for the effects.
Tensor run_watched(const StepFunction& step, const Tensors& arguments, HostTrace& trace);

class Recording {
 public:
  /// Records the step on `arguments`, which become its own, and runs it once. `rehearsal` is from a real run.
  Recording(const StepFunction& step, Tensors arguments, const HostTrace& rehearsal);

  const HostTrace& trace() const { return trace_; }
  /// Each replay overwrites it.
  const Tensor& result() const { return result_; }

  void replay(const Tensors& arguments);
  /// Runs the step for real instead, and throws if a replay from the same state ends differently.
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
