#include <flashgrad/gpt/hardware.h>
#include <fmt/core.h>

#include "commands.h"

namespace flashgrad::gpt::cli {

LoadedModel open_model(const ModelChoice& choice) {
  LoadModelOptions options{.device = choose_device(choice.device)};
  if (!choice.checkpoint.empty()) options.checkpoint = choice.checkpoint == "best" ? Which::best : Which::last;
  LoadedModel loaded = load_model(choice.path, options);
  if (choice.quiet) return loaded;

  if (choice.device == "auto" && cuda_status().gpu_present && !cuda_available()) {
    fmt::print(stderr, "note: the GPU is not used: {}\n", cuda_status().reason);
  }
  const std::string step = loaded.progress.step > 0 ? fmt::format(", step {}", loaded.progress.step) : "";
  fmt::print(stderr, "{}{}, on {}\n", loaded.path.string(), step, describe_device(options.device));
  return loaded;
}

}  // namespace flashgrad::gpt::cli
