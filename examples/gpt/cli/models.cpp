// Opening the model that a command names, and export.
#include <fmt/format.h>

#include "../checkpoint.h"
#include "../config/settings.h"
#include "../store/hugging_face/adapter.h"
#include "commands.h"
#include "suggestions.h"

namespace flashgrad::gpt::cli {

LoadedAnyModel open_model(const ModelChoice& choice) {
  refuse_hub_name(choice.path);
  LoadModelOptions options{.device = choose_device(choice.device),
                           .keep_bfloat16 = choice.dtype == "auto" || choice.dtype == name(bfloat16)};
  if (!choice.checkpoint.empty()) options.checkpoint = choice.checkpoint == "best" ? Which::best : Which::last;
  LoadedAnyModel loaded = load_any_model(choice.path, options);
  if (choice.dtype != "auto" && choice.dtype != "stored") loaded.model->to(choose_dtype(choice.dtype, options.device));
  if (choice.quiet) return loaded;

  if (choice.device == "auto" && cuda_status().gpu_present && !cuda_available())
    tell("note: the GPU is not used: " + cuda_status().reason);
  const std::string step = loaded.progress.step > 0 ? fmt::format(", step {}", loaded.progress.step) : "";
  tell(fmt::format("{}{}, on {}", loaded.path.string(), step, describe_device(options.device)));
  return loaded;
}

int run(const ExportCommand& command) {
  if (!command.base.empty() && !command.adapter) throw Error("--base is only for --adapter");
  const LoadedAnyModel loaded = open_model(command.model);
  if (command.adapter) {
    const std::filesystem::path base = detail::export_adapter(loaded, command.base, command.to, command.overwrite);
    tell(fmt::format("Wrote {}, which PeftModel loads onto the model in {}.", command.to, base.string()));
    return 0;
  }
  export_hugging_face(*loaded.model, loaded.tokenizer, command.to,
                      {.overwrite = command.overwrite, .items = loaded.settings.items});
  tell(fmt::format("Wrote {}, which AutoModelForCausalLM and AutoTokenizer load.", command.to));
  return 0;
}

}  // namespace flashgrad::gpt::cli
