// Generation: a preset with and without the KV cache, until its context is full; or a stored model as `sample` runs it.
#include <flashgrad/gpt/checkpoint.h>
#include <flashgrad/gpt/config/presets.h>
#include <flashgrad/gpt/config/settings.h>
#include <flashgrad/gpt/sampler.h>

#include <chrono>

#include "bench.h"

namespace flashgrad::bench {
namespace {

using Clock = std::chrono::steady_clock;

/// The weights that each new token reads. Of the embeddings, only the output layer is read whole.
double gb_per_token(const gpt::LanguageModel& model) {
  int64_t layers = 0, output = 0;
  for (const Tensor& parameter : model.parameters()) {
    const int64_t bytes = parameter.numel() * element_size(parameter.dtype());
    if (model.role(parameter).kind != gpt::Role::embedding) {
      layers += bytes;
    } else {
      output = model.config().vocabulary * model.config().width * element_size(parameter.dtype());
    }
  }
  return 1e-9 * static_cast<double>(layers + output);
}

/// One timing of new tokens, and the memory's speed just after it, since on a shared machine that changes.
struct Turn {
  Turn(const gpt::LanguageModel& model, double tokens_per_s, const Arguments& arguments)
      : tokens_per_s(tokens_per_s),
        weights_gb(gb_per_token(model)),
        memory_gb_per_s(bench::memory_gb_per_s(arguments.device, arguments.count("memory-mb") * int64_t{1'000'000})) {}

  double share() const { return weights_gb * tokens_per_s / memory_gb_per_s; }

  double tokens_per_s, weights_gb, memory_gb_per_s;
};

/// Prints the turn whose share of the memory's speed is the median.
void print_median(Row row, std::vector<Turn> turns, const Arguments& arguments) {
  std::ranges::sort(turns, {}, &Turn::share);
  const Turn& turn = turns[turns.size() / 2];
  row.number("tokens_per_s", turn.tokens_per_s, 1)
      .number("weights_mb", 1e3 * turn.weights_gb, 1)
      .number("weights_gb_per_s", turn.weights_gb * turn.tokens_per_s, 1)
      .number("memory_gb_per_s", turn.memory_gb_per_s, 1)
      .number("share", turn.share(), 2)
      .print(arguments);
}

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
  const Turn turn(model, 1e3 / cached, arguments);
  const double uncached = ms_per_token(false);
  Row row;
  row.text("preset", preset)
      .text("device", gpt::describe_device(device))
      .number("tokens", static_cast<double>(tokens))
      .number("cached_ms_per_token", cached, 3)
      .number("uncached_ms_per_token", uncached, 3)
      .number("speedup", uncached / cached, 1);
  print_median(row, {turn}, arguments);
}

void time_folder(const std::string& folder, const Arguments& arguments) {
  const Device device = arguments.device;
  const gpt::LoadedAnyModel loaded = gpt::load_any_model(folder, {.device = device, .keep_bfloat16 = true});
  const gpt::ModelConfig& config = loaded.model->config();
  const int64_t prompt = std::min<int64_t>(arguments.count("prompt"), config.context * 4 / 5);
  const int64_t tokens = std::min<int64_t>(arguments.count("tokens"), config.context - prompt);
  const auto ids = (arange(prompt) % config.vocabulary).to_vector<int64_t>();

  // The prompt has been read when the first token comes.
  std::vector<double> prompt_s;
  std::vector<Turn> turns;
  for (int round = 0; round < 5; ++round) {
    std::vector<Clock::time_point> times = {Clock::now()};
    gpt::generate_ids(*loaded.model, ids, {.tokens = 1 + tokens, .temperature = 0}, [&](int64_t /*id*/) {
      times.push_back(Clock::now());
      return true;
    });
    prompt_s.push_back(std::chrono::duration<double>(times[1] - times[0]).count());
    const double tokens_s = std::chrono::duration<double>(times.back() - times[1]).count();
    turns.emplace_back(*loaded.model, static_cast<double>(tokens) / tokens_s, arguments);
  }
  std::ranges::sort(prompt_s);
  Row row;
  row.text("model", folder)
      .text("device", gpt::describe_device(device))
      .text("dtype", name(loaded.model->parameters()[0].dtype()))
      .number("prompt_tokens_per_s", static_cast<double>(prompt) / prompt_s[2]);
  print_median(row, turns, arguments);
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
    .help = "Generation: presets with and without the KV cache, and stored models greedily after a prompt",
    .cases_help = "Presets or models' folders [default: baby]",
    .flags = {{"prompt", "Tokens in a stored model's prompt", "256"},
              {"tokens", "New tokens to time after it", "64"},
              {"memory-mb", "How much memory to measure its bandwidth on; `rows` takes 100", "256"}},
    .run = run,
});

}  // namespace
}  // namespace flashgrad::bench
