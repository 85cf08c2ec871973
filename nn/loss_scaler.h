#pragma once

#include "../autograd/function.h"
#include "../tensor/state_dict.h"

namespace flashgrad::nn {

struct LossScalerOptions {
  double initial_scale = 65536;
  int64_t growth_interval = 2000;  ///< the steps without an overflow after which the scale doubles
};

/// Dynamic loss scaling, like PyTorch's GradScaler: multiplies the loss so that small float16 gradients do not
/// underflow. No scale helps with an overflow in the forward pass; use float32 for such a model. All its state is on
/// the device, so a step needs no synchronisation and can be captured:
///
///     backward(scaler(loss));
///     optimizer.step_unless(scaler.unscale(parameters));
class LossScaler {
 public:
  explicit LossScaler(Device device, const LossScalerOptions& options = {});

  Tensor operator()(const Tensor& loss) const;

  /// Divides the gradients by the scale, and returns whether any is infinite or NaN, as a boolean scalar on the device.
  /// If so, the scale is halved. Call it once a step, with the parameters of all optimizers, after the last backward
  /// pass and before clipping; a second call throws. Under DataParallel all ranks have the same gradients by then, so
  /// they skip the same steps.
  Tensor unscale(const Tensors& parameters);

  /// The current scale: a float32 scalar from 2^-32 to 2^32, which later steps change in place. A value below 1 means
  /// that even unscaled gradients have overflowed.
  Tensor scale() const { return scale_; }

  /// Save it beside the optimizer's.
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  Tensor scale_;
  Tensor steps_since_change_;
  int64_t growth_interval_;
  /// `Storage::now()` when `unscale` last ran, or 0 if a loss has been scaled since.
  std::shared_ptr<uint64_t> unscaled_at_ = std::make_shared<uint64_t>();
};

}  // namespace flashgrad::nn
