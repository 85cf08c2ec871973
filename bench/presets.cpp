// The presets' settings, with the overrides of the command line.
#include <flashgrad/gpt/trainer.h>

#include "bench.h"

namespace flashgrad::bench {

bool is_preset(const std::string& name) {
  const auto is_named = [&](const gpt::Preset& preset) { return preset.settings.preset == name; };
  return name == "auto" || std::ranges::any_of(gpt::presets(), is_named);
}

gpt::Settings preset_settings(const std::string& preset, const Options& options, int64_t vocabulary, int64_t tokens) {
  gpt::Overrides overrides = options.settings;
  overrides["preset"] = preset;
  const Device device = options.device;
  return gpt::choose_settings(overrides, {device, gpt::nominal_flops_per_s(device), vocabulary, tokens, tokens});
}

}  // namespace flashgrad::bench
