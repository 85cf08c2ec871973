#pragma once

#include "module.h"

namespace flashgrad::nn {

/// An exponential moving average of a model's parameters, in at least float32. Buffers, such as BatchNorm's statistics,
/// are copied at each update. It follows the model to another device or dtype, and works in a CapturedStep.
///
///     MovingAverage average(model, 0.999);
///     average.update();  // after each step of the optimizer
///     { const auto averaged = average.apply(); evaluate(model); }
class MovingAverage {
  struct State;

 public:
  /// Within this scope, the model holds the averaged weights. Afterwards it gets its own back.
  class Applied {
   public:
    ~Applied();
    Applied(const Applied&) = delete;
    Applied& operator=(const Applied&) = delete;

   private:
    friend MovingAverage;
    explicit Applied(std::shared_ptr<State> state);

    std::shared_ptr<State> state_;
    Tensors own_;
  };

  explicit MovingAverage(const Module& model, double decay = 0.999);
  MovingAverage(MovingAverage&&) = default;
  MovingAverage& operator=(MovingAverage&&) = default;

  /// average = decay * average + (1 - decay) * parameter. The first update copies.
  void update();
  [[nodiscard("the model holds the average only while the result lives, so give it a name")]] Applied apply() const;

  /// Under the model's names, so that the model can load it. It shares the average's memory.
  StateDict state_dict() const;
  /// Copies values in, and the next update continues from them. A state that does not fit throws and changes nothing.
  void load_state_dict(const StateDict& state);

 private:
  State& state() const;

  std::shared_ptr<State> state_;
};

}  // namespace flashgrad::nn
