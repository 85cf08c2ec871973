#include "loss_scaler.h"

#include "../autograd/fusion.h"
#include "../kernels/runtime/capture.h"
#include "../ops/arithmetic.h"
#include "../ops/creation.h"
#include "../ops/in_place.h"
#include "../ops/unary.h"
#include "../ops/views.h"
#include "../tensor/impl.h"
#include "optimizer_support.h"

namespace flashgrad::nn {

using namespace detail;

namespace {

constexpr double largest_scale = 0x1p32;

double checked_scale(double scale) {
  check(scale >= 1 / largest_scale && scale <= largest_scale, "LossScaler: a scale must be from 2^-32 to 2^32, not {}",
        scale);
  return scale;
}

}  // namespace

LossScaler::LossScaler(Device device, const LossScalerOptions& options)
    : scale_(full({}, checked_scale(options.initial_scale), {float32, device})),
      steps_since_change_(zeros({}, {int64, device})),
      growth_interval_(options.growth_interval) {
  check(growth_interval_ > 0, "LossScaler: growth_interval must be positive, not {}", growth_interval_);
}

Tensor LossScaler::operator()(const Tensor& loss) const {
  check_floating("LossScaler", loss);
  check_same_device("LossScaler", {loss, scale_});
  now_and_on_replay([unscaled_at = unscaled_at_] { *unscaled_at = 0; });
  return to(loss, wide(loss.dtype())) * scale_;
}

Tensor LossScaler::unscale(const Tensors& parameters) {
  const OpScope scope("LossScaler");
  const NoGrad no_grad;
  const Fusion off(false);  // a few scalars are not worth compiling a kernel
  const Tensors reached = with_gradients(parameters);
  check(!reached.empty(), "LossScaler: none of the {} parameters has a gradient", parameters.size());
  for (const Tensor& parameter : reached) {
    check_same_device("LossScaler", {parameter, scale_});
    // An earlier call may have changed the scale that such a gradient was made with.
    check(parameter.grad().impl().storage->created_at >= *unscaled_at_,
          "LossScaler: unscale was called twice in one step; call it once, with the parameters of all optimizers");
  }
  *unscaled_at_ = Storage::now();
  rescale_gradients(reached, 1 / scale_);
  Tensor overflowed = !isfinite(gradient_sum_of_squares("LossScaler", reached));

  const Tensor grows = steps_since_change_ + 1 >= growth_interval_;
  const Tensor next = where(overflowed, scale_ / 2, where(grows, scale_ * 2, scale_));
  copy_(scale_, clamp(next, 1 / largest_scale, largest_scale));
  copy_(steps_since_change_, where(overflowed || grows, 0, steps_since_change_ + 1));
  return overflowed;
}

StateDict LossScaler::state_dict() const { return {{"scale", scale_}, {"calm_steps", steps_since_change_}}; }

void LossScaler::load_state_dict(const StateDict& state) {
  const auto scalar = [&](const char* key) {
    check(state.contains(key) && state.at(key).dim() == 0, "LossScaler: the state has no scalar \"{}\"", key);
    return state.at(key);
  };
  const double scale = checked_scale(scalar("scale").item());
  const auto steps = scalar("calm_steps").item<int64_t>();
  check(steps >= 0, "LossScaler: the state's \"calm_steps\" is negative: {}", steps);
  check(state.size() == 2, "LossScaler: the state has {} entries, not 2", state.size());
  fill_(scale_, scale);
  fill_(steps_since_change_, steps);
}

}  // namespace flashgrad::nn
