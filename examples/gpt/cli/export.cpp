#include <flashgrad/gpt/hugging_face.h>
#include <fmt/core.h>

#include "commands.h"

namespace flashgrad::gpt::cli {

int run(const ExportCommand& command) {
  const LoadedModel loaded = open_model(command.model);
  export_hugging_face(loaded.model, loaded.tokenizer, command.to, {.overwrite = command.overwrite});
  fmt::print(stderr, "Wrote {}, which AutoModelForCausalLM and AutoTokenizer load.\n", command.to);
  return 0;
}

}  // namespace flashgrad::gpt::cli
