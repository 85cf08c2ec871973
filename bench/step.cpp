// One whole training step: cutting the batch, forward, backward, clipping and the update.
#include <flashgrad/gpt/config/presets.h>
#include <flashgrad/gpt/config/settings.h>
#include <flashgrad/gpt/trainer.h>

#include "bench.h"

namespace flashgrad::bench {
namespace {

void time_preset(const std::string& preset, int steps, const Arguments& arguments) {
  const Device device = arguments.device;
  const int64_t vocabulary = preset == "gpt2" ? 50304 : 65;
  const int64_t text = 1 << 18;
  gpt::Overrides overrides = {{"preset", preset}};
  for (const char* flag : {"batch", "dropout", "dtype"}) {
    if (!arguments.flags.at(flag).empty()) overrides[flag] = arguments.flags.at(flag);
  }
  const gpt::Settings settings =
      gpt::choose_settings(overrides, {device, gpt::nominal_flops_per_s(device), vocabulary, text, text});
  const Tensor tokens = to(randint(0, vocabulary, {text}), vocabulary > 256 ? uint16 : uint8);

  empty_cache(device);
  reset_peak_memory(device);
  std::unique_ptr<gpt::Gpt> model;
  std::unique_ptr<gpt::Trainer> trainer;
  const double first_step_s = seconds(device, [&] {
    model = std::make_unique<gpt::Gpt>(settings.model, device);
    trainer = std::make_unique<gpt::Trainer>(*model, settings, tokens);
    trainer->step();
  });
  const auto step = [&] { trainer->step(); };
  const double step_ms = median_ms(device, step, steps, 5);
  Row()
      .text("preset", preset)
      .text("device", gpt::describe_device(device))
      .text("dtype", name(gpt::choose_dtype(settings.dtype, device)))
      .number("step_ms", step_ms, 3)
      .number("tokens_per_s", 1e3 * static_cast<double>(settings.batch * settings.model.context) / step_ms)
      .number("first_step_s", first_step_s, 2)
      .number("peak_mib", static_cast<double>(memory_stats(device).peak_bytes) / (1 << 20))
      .print(arguments);
  print_profile(arguments, step, steps);
}

void run(const Arguments& arguments) {
  const int steps = arguments.count("steps");
  std::vector<std::string> presets = arguments.cases;
  if (presets.empty())
    presets = arguments.device == cpu ? std::vector<std::string>{"tiny"} : std::vector<std::string>{"baby", "gpt2"};
  for (const std::string& preset : presets) time_preset(preset, steps, arguments);
}

const bool registered = register_benchmark({
    .name = "step",
    .help = "One training step of a GPT",
    .cases_help = "Presets [default: tiny on the CPU; baby and gpt2 on a GPU]",
    .flags = {{"steps", "Steps in each of five timed rounds", "10"},
              {"batch", "In place of the preset's", ""},
              {"dropout", "In place of the preset's", ""},
              {"dtype", "In place of what a new run takes", ""},
              profile_flag},
    .run = run,
});

}  // namespace
}  // namespace flashgrad::bench
