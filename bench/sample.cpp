// Generation: a preset with and without the KV cache, until its context is full; or a stored model as `sample` runs it.
#include <flashgrad/gpt/checkpoint.h>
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

/// One timing of new tokens, and the memory's bandwidth just after it, since on a shared machine that changes.
struct Round {
  Round(const gpt::LanguageModel& model, double tokens_per_s, const Options& options)
      : tokens_per_s(tokens_per_s),
        weights_gb(gb_per_token(model)),
        memory_gb_per_s(bench::memory_gb_per_s(options.device, options.memory_mb * int64_t{1'000'000})) {}

  double share() const { return weights_gb * tokens_per_s / memory_gb_per_s; }

  double tokens_per_s, weights_gb, memory_gb_per_s;
};

/// Prints the round whose share of the memory's bandwidth is the median.
void print_median(Row row, std::vector<Round> rounds, const Options& options) {
  std::ranges::sort(rounds, {}, &Round::share);
  const Round& round = rounds[rounds.size() / 2];
  row.insert(row.end(), {{"tokens_per_s", round.tokens_per_s},
                         {"weights_mb", 1e3 * round.weights_gb},
                         {"weights_gb_per_s", round.weights_gb * round.tokens_per_s},
                         {"memory_gb_per_s", round.memory_gb_per_s},
                         {"share", round.share()}});
  print(row, options.json);
}

void sample_preset(const std::string& preset, const Options& options) {
  const Device device = options.device;
  gpt::Gpt model(preset_settings(preset, options, preset == "gpt2" ? 50257 : 65, 1 << 20).model, device);
  model.eval();

  const int64_t tokens = model.config().context;
  const auto ms_per_token = [&](bool cache) {
    gpt::generate_ids(model, {0}, {.tokens = 8, .cache = cache});
    const double taken = seconds(device, [&] { gpt::generate_ids(model, {0}, {.tokens = tokens, .cache = cache}); });
    return 1e3 * taken / static_cast<double>(tokens);
  };
  const double cached = ms_per_token(true);
  const Round round(model, 1e3 / cached, options);
  const double uncached = ms_per_token(false);
  const Row row = {{"preset", preset},
                   {"device", gpt::describe_device(device)},
                   {"tokens", tokens},
                   {"cached_ms_per_token", cached},
                   {"uncached_ms_per_token", uncached},
                   {"speedup", uncached / cached}};
  print_median(row, {round}, options);
}

/// `tokens_per_s` is that of greedy decoding, which the peers time too.
void sample_folder(const std::string& folder, const Options& options) {
  const Device device = options.device;
  const gpt::LoadedAnyModel loaded = gpt::load_any_model(folder, {.device = device, .keep_bfloat16 = true});
  const gpt::ModelConfig& config = loaded.model->config();
  const int64_t prompt = std::min<int64_t>(options.prompt, config.context * 4 / 5);
  const int64_t tokens = std::min<int64_t>(options.tokens, config.context - prompt);
  const auto ids = (arange(prompt) % config.vocabulary).to_vector<int64_t>();

  // The prompt has been read when the first token comes.
  std::vector<double> prompt_s;
  const auto tokens_per_s = [&](gpt::SampleOptions sampling) {
    sampling.tokens = 1 + tokens;
    std::vector<Clock::time_point> times = {Clock::now()};
    gpt::generate_ids(*loaded.model, ids, sampling, [&](int64_t /*id*/) {
      times.push_back(Clock::now());
      return true;
    });
    prompt_s.push_back(std::chrono::duration<double>(times[1] - times[0]).count());
    return static_cast<double>(tokens) / std::chrono::duration<double>(times.back() - times[1]).count();
  };
  std::vector<Round> rounds;
  std::vector<double> sampled, with_top_p;
  for (int i = 0; i < 5; ++i) {
    sampled.push_back(tokens_per_s({}));
    with_top_p.push_back(tokens_per_s({.top_p = 0.9}));
    rounds.emplace_back(*loaded.model, tokens_per_s({.temperature = 0}), options);
  }
  const Row row = {{"model", folder},
                   {"device", gpt::describe_device(device)},
                   {"dtype", name(loaded.model->parameters()[0].dtype())},
                   {"prompt_tokens_per_s", static_cast<double>(prompt) / median(prompt_s)},
                   {"sampled_tokens_per_s", median(sampled)},
                   {"top_p_tokens_per_s", median(with_top_p)}};
  print_median(row, rounds, options);
}

}  // namespace

void run_sample(const Options& options) {
  for (const std::string& name : options.cases) (is_preset(name) ? sample_preset : sample_folder)(name, options);
}

}  // namespace flashgrad::bench
