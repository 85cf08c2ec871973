#include "../kernels/check.h"
#include "../ops/arithmetic.h"
#include "../ops/in_place.h"
#include "optimizer.h"
#include "optimizer_support.h"

namespace flashgrad::nn {

using namespace detail;

namespace {

std::vector<std::string> moments_for(const std::vector<SGD::Group>& groups) {
  const auto has_momentum = [](const SGD::Group& group) { return group.options.momentum != 0; };
  if (std::none_of(groups.begin(), groups.end(), has_momentum)) return {};
  return {"momentum"};
}

}  // namespace

SGD::SGD(const Tensors& parameters, const SGDOptions& options) : SGD(std::vector<Group>{{parameters, options}}) {}

SGD::SGD(const std::vector<Group>& groups) : Optimizer("SGD", moments_for(groups)) {
  for (const auto& [parameters, options] : groups) {
    check_fraction("SGD", "momentum", options.momentum);
    check_not_negative("SGD", "weight_decay", options.weight_decay);
    check(!options.nesterov || options.momentum > 0, "SGD: nesterov needs a momentum above 0");
    add_group(parameters, options.lr);
    options_.push_back(options);
  }
}

void SGD::update(const std::vector<std::vector<const Slot*>>& groups) {
  for (size_t group = 0; group < groups.size(); ++group) {
    const SGDOptions& options = options_[group];
    std::map<Device, Tensor> steps;
    for (const Slot* slot : groups[group]) {
      const Device device = slot->parameter.device();
      Tensor& step = steps[device];
      if (!step.defined()) step = live_scalar([lr = live_lr(static_cast<int>(group))] { return -lr(); }, device);
      Tensor direction = slot->parameter.grad();
      if (options.weight_decay != 0) direction = direction + options.weight_decay * slot->parameter;
      if (options.momentum != 0) {
        const Tensor velocity = add_(mul_(slot->moments[0], options.momentum), direction);
        direction = options.nesterov ? direction + options.momentum * velocity : velocity;
      }
      add_(slot->parameter, direction, step);
    }
  }
}

}  // namespace flashgrad::nn
