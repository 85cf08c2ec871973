// One whole training step: drawing the batch, forward, backward, clipping and the update.
#include <flashgrad/gpt/trainer.h>

#include "bench.h"

namespace flashgrad::bench {
namespace {

void time_step(const std::string& preset, const Options& options) {
  const Device device = options.device;
  const int64_t vocabulary = preset == "gpt2" ? 50304 : 65;
  const int64_t text = 1 << 18;
  const gpt::Settings settings = preset_settings(preset, options, vocabulary, text);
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
  const double step_ms = median_ms(device, step, options.steps, 5);
  print({{"preset", preset},
         {"device", gpt::describe_device(device)},
         {"dtype", name(gpt::choose_dtype(settings.dtype, device))},
         {"step_ms", step_ms},
         {"tokens_per_s", 1e3 * static_cast<double>(settings.batch * settings.model.context) / step_ms},
         {"first_step_s", first_step_s},
         {"peak_mib", memory_stats(device).peak_bytes >> 20}},
        options.json);
  print_profile(options, step, options.steps);
}

}  // namespace

void run_step(const Options& options) {
  for (const std::string& preset : options.cases_or({"tiny"}, {"baby", "gpt2"})) time_step(preset, options);
}

}  // namespace flashgrad::bench
