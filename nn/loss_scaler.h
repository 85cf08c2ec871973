#pragma once

#include "../autograd/function.h"
#include "../tensor/state_dict.h"

namespace flashgrad::nn {

struct LossScalerOptions {
  double initial_scale = 65536;
  int64_t growth_interval = 2000;  ///< the steps without an overflow after which the scale doubles
};

/// Keeps float16 gradients from vanishing, by multiplying the loss by as large a scale as does not overflow them. All
/// its state is on the device, so that a step waits for nothing and can be captured:
///
///     backward(scaler(loss));
///     optimizer.step_unless(scaler.unscale(parameters));
class LossScaler {
 public:
  explicit LossScaler(Device device, const LossScalerOptions& options = {});

  Tensor operator()(const Tensor& loss) const;

  /// Divides the gradients by the scale, and returns whether any is not finite, as a boolean scalar. If so, the scale
  /// is halved. Call it once a step, with the parameters of all optimizers: after every backward pass, and before
  /// clipping. DataParallel has by then given all ranks the same gradients, so they decide alike.
  Tensor unscale(const Tensors& parameters);

  /// A float32 scalar, from 2^-32 to 2^32, which later steps change. Below 1, even unscaled gradients have overflowed.
  Tensor scale() const { return scale_; }

  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  Tensor scale_;
  Tensor calm_steps_;  ///< since the scale last changed
  int64_t growth_interval_;
  /// How many storages had been made when `unscale` last ran, or 0 if a loss has been scaled since.
  std::shared_ptr<uint64_t> unscaled_at_ = std::make_shared<uint64_t>();
};

}  // namespace flashgrad::nn
