// --optimizer lion: each weight moves by the sign of its momentum (Chen et al., 2023).
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/command_line.h>

namespace fg = flashgrad;
namespace gpt = fg::gpt;

struct Lion : fg::nn::Optimizer {
  explicit Lion(const gpt::OptimizerSite& site) : Optimizer("Lion", {"momentum"}) {
    // Sign updates are larger than AdamW's, so Lion divides the rate by `ratio`, and multiplies weight decay by it.
    const double ratio = site.settings.setting<double>("lion-ratio");
    for (const gpt::ParameterGroup& group : site.groups) {
      add_group(group.parameters, group.lr / ratio);
      decays.push_back(group.weight_decay * ratio);
    }
  }
  std::vector<double> decays;

  void update(const std::vector<std::vector<const Slot*>>& groups) override {
    for (const auto& group : groups) {
      for (const Slot* slot : group) {
        const fg::Tensor &weight = slot->parameter, &momentum = slot->moments[0];
        const fg::Tensor direction = fg::sign(0.9 * momentum + 0.1 * weight.grad());
        // The rate is a device tensor, so that a CUDA graph of the step still follows the schedule.
        const fg::Tensor lr = lr_tensor(*slot).to(weight.dtype());
        fg::sub_(weight, lr * (direction + decays[slot->group] * weight));
        fg::copy_(momentum, 0.99 * momentum + 0.01 * weight.grad());
      }
    }
  }
};

const bool has_lion = gpt::register_optimizer({
    .name = "lion",
    .help = "the sign of the momentum, for every parameter",
    .settings = {{.name = "lion-ratio", .help = "--lr / Lion's rate", .by_default = 3.0, .least = 0.01}},
    .make = [](const gpt::OptimizerSite& site) { return std::make_unique<Lion>(site); },
});
