#include <fmt/format.h>

#include <random>

#include "../sampler.h"
#include "../text/utf8.h"
#include "commands.h"

namespace flashgrad::gpt::cli {

int run(const SampleCommand& command, void (*show)(std::string_view)) {
  SampleOptions options{.tokens = command.tokens,
                        .temperature = command.temperature,
                        .top_k = command.top_k,
                        .top_p = command.top_p,
                        .stop = command.stop,
                        .seed = command.seed ? *command.seed : std::random_device()(),
                        .cache = !command.no_cache};
  options.check();
  if (command.samples < 1) throw Error(fmt::format("--samples must be 1 or more, not {}", command.samples));

  const LoadedAnyModel loaded = open_model(command.model);
  const int64_t prompt_tokens = std::ssize(loaded.tokenizer.encode(command.prompt, "the prompt"));
  if (const int64_t context = loaded.model->config().context; prompt_tokens > context) {
    tell(fmt::format("The prompt has {} {}s, of which the model sees the last {}.", prompt_tokens,
                     loaded.tokenizer.unit(), context));
  }
  if (!command.seed && options.temperature > 0) tell(fmt::format("--seed {} repeats this text.", options.seed));

  for (int64_t sample = 0; sample < command.samples; ++sample, ++options.seed) {
    if (sample > 0) show("---\n");
    show(command.prompt);
    std::string pending;  // A model of bytes writes a character in parts.
    generate(*loaded.model, loaded.tokenizer, command.prompt, options, [&](std::string_view bytes) {
      pending += bytes;
      const size_t whole = pending.size() - detail::unfinished_utf8(pending);
      show(std::string_view(pending).substr(0, whole));
      pending.erase(0, whole);
      return true;
    });
    show(pending + "\n");
  }
  return 0;
}

}  // namespace flashgrad::gpt::cli
