// Generation with and without the KV cache, from one token until the context is full.
#include <flashgrad/gpt/presets.h>
#include <flashgrad/gpt/sampler.h>
#include <flashgrad/gpt/train/hardware.h>

#include "bench.h"

namespace flashgrad::bench {
namespace {

void time_preset(const std::string& preset, const Arguments& arguments) {
  const Device device = arguments.device;
  const gpt::Workload workload{device, gpt::nominal_flops_per_s(device), preset == "gpt2" ? 50257 : 65, 1 << 20,
                               1 << 20};
  gpt::Gpt model(gpt::choose_settings({{"preset", preset}}, workload).model, device);
  model.eval();

  const int64_t tokens = model.config().context;
  const auto ms_per_token = [&](bool cache) {
    gpt::generate_ids(model, {0}, {.tokens = 8, .cache = cache});
    const double taken = seconds(device, [&] { gpt::generate_ids(model, {0}, {.tokens = tokens, .cache = cache}); });
    return 1e3 * taken / static_cast<double>(tokens);
  };
  const double cached = ms_per_token(true);
  const double uncached = ms_per_token(false);
  Row()
      .text("preset", preset)
      .text("device", gpt::describe_device(device))
      .number("tokens", static_cast<double>(tokens))
      .number("cached_ms_per_token", cached, 3)
      .number("uncached_ms_per_token", uncached, 3)
      .number("speedup", uncached / cached, 1)
      .print(arguments);
}

void run(const Arguments& arguments) {
  if (arguments.cases.empty()) time_preset("baby", arguments);
  for (const std::string& preset : arguments.cases) time_preset(preset, arguments);
}

const bool registered = register_benchmark({
    .name = "sample",
    .help = "Generation with and without the KV cache",
    .cases_help = "Presets [default: baby]",
    .run = run,
});

}  // namespace
}  // namespace flashgrad::bench
