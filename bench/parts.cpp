// What it costs to replace a part of the GPT: a step with each part restated in plain ops, over the baseline's step.
#include <flashgrad/gpt/config/presets.h>
#include <flashgrad/gpt/trainer.h>

#include <algorithm>

#include "../examples/restated_parts.h"
#include "bench.h"

namespace flashgrad::bench {
namespace {

struct Contender {
  Contender(const gpt::Settings& settings, const Tensor& tokens, Device device)
      : model(settings.model, device), trainer(model, settings, tokens) {}

  gpt::Gpt model;
  gpt::Trainer trainer;
};

void time_preset(const std::string& preset, const Arguments& arguments) {
  const Device device = arguments.device;
  const int64_t text = 1 << 18;
  const Tensor tokens = to(randint(0, 65, {text}), uint8);
  const gpt::Settings base = gpt::choose_settings({{"preset", preset}, {"dtype", arguments.flags.at("dtype")}},
                                                  {device, gpt::nominal_flops_per_s(device), 65, text, text});
  for (const std::string part : {"mlp", "attention", "block", "stack", "loss", "optimizer"}) {
    gpt::Settings settings = base;
    if (part == "optimizer") settings.optimizer = "plain-" + base.optimizer;
    if (part != "optimizer") settings.model.set_architecture(base.model.architecture_name() + "-" + part);
    Contender ours(base, tokens, device);
    Contender theirs(settings, tokens, device);
    // They take turns, so that the machine's load weighs on both alike.
    std::vector<double> ratios(arguments.count("rounds"));
    for (double& ratio : ratios) {
      const double base_ms = median_ms(
          device, [&] { ours.trainer.step(); }, 2, 1);
      ratio = median_ms(
                  device, [&] { theirs.trainer.step(); }, 2, 1) /
              base_ms;
    }
    std::ranges::sort(ratios);
    Row()
        .text("preset", preset)
        .text("part", part)
        .number("of_baseline", ratios[ratios.size() / 2], 3)
        .print(arguments);
    print_profile(arguments, [&] { theirs.trainer.step(); });
  }
}

void run(const Arguments& arguments) {
  restated::register_all();
  const std::vector<std::string> usual = {"tiny", "tiny-fast"};
  for (const std::string& preset : arguments.cases.empty() ? usual : arguments.cases) time_preset(preset, arguments);
}

const bool registered = register_benchmark({
    .name = "parts",
    .help = "A training step with one part of the GPT restated in plain ops",
    .cases_help = "Presets [default: tiny and tiny-fast]",
    .flags = {{"rounds", "Pairs of timings, whose median ratio counts", "41"},
              {"dtype", "As for train", "auto"},
              profile_flag},
    .run = run,
});

}  // namespace
}  // namespace flashgrad::bench
