#include <cmath>

#include "../kernels/runtime/capture.h"
#include "../tensor/impl.h"
#include "optimizer.h"
#include "optimizer_support.h"

namespace flashgrad::nn {

using namespace detail;

namespace {

AdamWStep coefficients(const AdamWOptions& options, double lr, int64_t update) {
  const auto steps = static_cast<double>(update);
  return {.beta1 = options.beta1,
          .beta2 = options.beta2,
          .eps = options.eps,
          .shrink = 1 - lr * options.weight_decay,
          .step_size = lr / (1 - std::pow(options.beta1, steps)),
          .root_correction = 1 / std::sqrt(1 - std::pow(options.beta2, steps))};
}

}  // namespace

AdamW::AdamW(const Tensors& parameters, const AdamWOptions& options)
    : AdamW(std::vector<Group>{{parameters, options}}) {}

AdamW::AdamW(const std::vector<Group>& groups) : Optimizer("AdamW", {"mean", "square"}) {
  for (const auto& [parameters, options] : groups) {
    check_fraction("AdamW", "beta1", options.beta1);
    check_fraction("AdamW", "beta2", options.beta2);
    check_not_negative("AdamW", "eps", options.eps);
    check_not_negative("AdamW", "weight_decay", options.weight_decay);
    check_not_negative("AdamW", "max_grad_norm", options.max_grad_norm);
    add_group(parameters, options.lr);
    options_.push_back(options);
  }
}

void AdamW::update(const std::vector<std::vector<const Slot*>>& groups) { update_unless(groups, {}); }

void AdamW::update_unless(const std::vector<std::vector<const Slot*>>& groups, const Tensor& skip) {
  Tensors parameters;
  for (const auto& group : groups) {
    for (const Slot* slot : group) parameters.push_back(slot->parameter);
  }
  const bool clips =
      std::any_of(options_.begin(), options_.end(), [](const auto& options) { return options.max_grad_norm > 0; });
  const Tensor sum_of_squares = clips && !parameters.empty() ? gradient_sum_of_squares("AdamW", parameters) : Tensor();

  for (size_t group = 0; group < groups.size(); ++group) {
    // One kernel call serves all parameters that agree in these; nearly always, that is the whole group.
    std::map<std::tuple<int64_t, DType, Device, bool>, std::vector<const Slot*>> batches;
    for (const Slot* slot : groups[group]) {
      const bool has_float16 = view_of(slot->parameter.impl().low_precision).dtype == float16;
      batches[{*slot->updates, slot->parameter.dtype(), slot->parameter.device(), has_float16}].push_back(slot);
    }

    const AdamWOptions& options = options_[group];
    for (const auto& [key, slots] : batches) {
      AdamWArgs args = {.max_norm = options.max_grad_norm, .skip = view_of(skip)};
      if (options.max_grad_norm > 0) args.sum_of_squares = view_of(sum_of_squares);
      args.step = live([options, lr = live_lr(static_cast<int>(group)), updates = slots.front()->updates] {
        return coefficients(options, lr(), *updates);
      });
      Tensors grads;
      for (const Slot* slot : slots) {
        slot->updates.must_equal(slots.front()->updates);
        const Tensor& parameter = slot->parameter;
        args.slots.push_back({view_of(parameter), view_of(grads.emplace_back(dense(parameter.grad()))),
                              view_of(slot->moments[0]), view_of(slot->moments[1]), low_precision_of(parameter, skip)});
      }
      backend(std::get<Device>(key)).adamw(args);
      for (const Slot* slot : slots) {
        mark_changed_with_low_precision(slot->parameter);
        for (const Tensor& moment : slot->moments) mark_changed(moment);
      }
    }
  }
}

}  // namespace flashgrad::nn
