// What it costs to replace a part of the GPT: a step with each part restated in plain ops, over the baseline's step.
#include <flashgrad/gpt/trainer.h>

#include "../examples/restated_parts.h"
#include "bench.h"

namespace flashgrad::bench {
namespace {

struct Contender {
  Contender(const gpt::Settings& settings, const Tensor& tokens, Device device)
      : model(settings.model, device), trainer(model, settings, tokens) {}

  double step_ms(Device device) {
    const auto step = [&] { trainer.step(); };
    return median_ms(device, step, 2, 1);
  }

  gpt::Gpt model;
  gpt::Trainer trainer;
};

void time_parts(const std::string& preset, const Options& options) {
  const Device device = options.device;
  const int64_t text = 1 << 18;
  const Tensor tokens = to(randint(0, 65, {text}), uint8);
  const gpt::Settings base = preset_settings(preset, options, 65, text);
  for (const std::string part : {"mlp", "attention", "block", "stack", "loss", "optimizer"}) {
    gpt::Settings settings = base;
    if (part == "optimizer") settings.optimizer = "plain-" + base.optimizer;
    if (part != "optimizer") settings.model.set_architecture(base.model.architecture_name() + "-" + part);
    Contender ours(base, tokens, device);
    Contender theirs(settings, tokens, device);
    // They alternate, so that the machine's load weighs on both alike.
    std::vector<double> ratios(options.rounds);
    for (double& ratio : ratios) {
      const double base_ms = ours.step_ms(device);
      ratio = theirs.step_ms(device) / base_ms;
    }
    print({{"preset", preset}, {"part", part}, {"of_baseline", median(ratios)}}, options.json);
    print_profile(options, [&] { theirs.trainer.step(); });
  }
}

}  // namespace

void run_parts(const Options& options) {
  restated::register_all();
  for (const std::string& preset : options.cases_or({"tiny", "tiny-fast"}, {"baby", "fast"}))
    time_parts(preset, options);
}

}  // namespace flashgrad::bench
