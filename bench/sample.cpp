// Generation: a preset with and without the KV cache, until its context is full; or a stored model as `sample` runs it.
#include <flashgrad/gpt/checkpoint.h>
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

void time_folder(const std::string& folder, const Arguments& arguments) {
  const Device device = arguments.device;
  const gpt::LoadedAnyModel loaded = gpt::load_any_model(folder, {.device = device, .keep_bfloat16 = true});
  const gpt::ModelConfig& config = loaded.model->config();
  const int64_t prompt = std::min<int64_t>(256, config.context * 4 / 5);
  const int64_t tokens = std::min<int64_t>(64, config.context - prompt);
  const Tensor ids = unsqueeze(arange(prompt + tokens, {.device = device}) % config.vocabulary, 0);

  const NoGrad no_grad;
  std::vector<double> prompt_s;
  std::vector<double> tokens_s;
  for (int round = 0; round < 5; ++round) {
    gpt::KvCache cache;
    const auto read_up_to = [&](int64_t end) {
      loaded.model->next_logits(slice(ids, 1, cache.length, end), &cache).to_vector<float>();
    };
    prompt_s.push_back(seconds(device, [&] { read_up_to(prompt); }));
    tokens_s.push_back(seconds(device, [&] {
      for (int64_t token = 1; token <= tokens; ++token) read_up_to(prompt + token);
    }));
  }
  std::ranges::sort(prompt_s);
  std::ranges::sort(tokens_s);
  Row()
      .text("model", folder)
      .text("device", gpt::describe_device(device))
      .text("dtype", name(loaded.model->parameters()[0].dtype()))
      .number("prompt_tokens_per_s", static_cast<double>(prompt) / prompt_s[2])
      .number("tokens_per_s", static_cast<double>(tokens) / tokens_s[2], 1)
      .print(arguments);
}

void run(const Arguments& arguments) {
  if (arguments.cases.empty()) time_preset("baby", arguments);
  for (const std::string& name : arguments.cases) {
    const auto is_named = [&](const gpt::Preset& preset) { return preset.settings.preset == name; };
    (std::ranges::any_of(gpt::presets(), is_named) || name == "auto" ? time_preset : time_folder)(name, arguments);
  }
}

const bool registered = register_benchmark({
    .name = "sample",
    .help = "Generation: presets with and without the KV cache, and models after a prompt of 256 tokens",
    .cases_help = "Presets or models' folders [default: baby]",
    .run = run,
});

}  // namespace
}  // namespace flashgrad::bench
