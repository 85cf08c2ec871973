#include <fmt/format.h>

#include "../store/hugging_face.h"
#include "commands.h"

namespace flashgrad::gpt::cli {

int run(const ExportCommand& command) {
  const LoadedAnyModel loaded = open_model(command.model);
  export_hugging_face(*loaded.model, loaded.tokenizer, command.to,
                      {.overwrite = command.overwrite, .items = loaded.settings.items});
  tell(fmt::format("Wrote {}, which AutoModelForCausalLM and AutoTokenizer load.", command.to));
  return 0;
}

}  // namespace flashgrad::gpt::cli
