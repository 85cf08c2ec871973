#include <flashgrad/gpt/sampler.h>
#include <fmt/core.h>

#include <cerrno>
#include <cstdio>
#include <random>

#include "commands.h"

namespace flashgrad::gpt::cli {

namespace {

bool show(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) return true;
  throw Error("cannot write to standard output: " + std::generic_category().message(errno));
}

}  // namespace

int run(const SampleCommand& command) {
  SampleOptions options{.tokens = command.tokens,
                        .temperature = command.temperature,
                        .top_k = command.top_k,
                        .top_p = command.top_p,
                        .stop = command.stop,
                        .seed = command.seed ? *command.seed : std::random_device()(),
                        .cache = !command.no_cache};
  options.check();
  if (command.samples < 1) throw Error(fmt::format("--samples must be 1 or more, not {}", command.samples));

  const LoadedModel loaded = open_model(command.model);
  const int64_t prompt_tokens = std::ssize(loaded.tokenizer.encode(command.prompt, "the prompt"));
  if (const int64_t context = loaded.model.config().context; prompt_tokens > context) {
    fmt::print(stderr, "The prompt has {} {}s, of which the model sees the last {}.\n", prompt_tokens,
               loaded.tokenizer.unit(), context);
  }
  if (!command.seed && options.temperature > 0) fmt::print(stderr, "--seed {} repeats this text.\n", options.seed);

  for (int64_t sample = 0; sample < command.samples; ++sample, ++options.seed) {
    if (sample > 0) show("---\n");
    show(command.prompt);
    generate(loaded.model, loaded.tokenizer, command.prompt, options, show);
    show("\n");
  }
  return 0;
}

}  // namespace flashgrad::gpt::cli
