#include <fmt/format.h>

#include <cmath>

#include "../evaluation.h"
#include "../text/phrasing.h"
#include "../train/hardware.h"
#include "commands.h"

namespace flashgrad::gpt::cli {

int run(const EvalCommand& command) {
  if (command.data.empty()) throw Error("--data is needed: the files or folders of text to measure the loss on");
  const Encoding encoding = parse_encoding(command.encoding);
  const LoadedAnyModel loaded = open_model(command.model);
  const Tokenizer& tokenizer = loaded.tokenizer;
  const Text text = Text::read({command.data.begin(), command.data.end()},
                               {.encoding = tokenizer.encoding_for(encoding), .encoding_name = command.encoding});
  for (const std::string& notice : text.notices()) tell("note: " + notice);

  const Tensor tokens = tokenizer.encode(text, {.replacement = command.replace_unseen});
  if (const auto unseen = tokenizer.unseen(text); !unseen.empty()) {
    tell("note: replaced characters that the model has not seen: " + describe_characters(unseen));
  }
  const int64_t context = loaded.model->config().context;
  if (count_windows(tokens.numel(), context) == 0) {
    throw Error(fmt::format("{} has {} {}s, but the model's context of {} needs at least {}", text.name(),
                            tokens.numel(), tokenizer.unit(), context, context + 1));
  }

  const Evaluation result = evaluate(*loaded.model, tokens);
  if (!std::isfinite(result.loss)) throw Error(loaded.path.string() + " gives a loss that is NaN or infinite");
  const double bits = result.loss / std::log(2.0);
  if (command.json) {
    print(fmt::format(R"({{"loss":{},"bits":{},"unit":"{}","windows":{},"tokens":{}}})"
                      "\n",
                      result.loss, bits, tokenizer.unit(), result.windows, result.windows * context));
  } else {
    print(fmt::format("loss {:.4f} nats a {} ({:.4f} bits, perplexity {:.2f}) over {} windows of {}\n", result.loss,
                      tokenizer.unit(), bits, std::exp(result.loss), detail::with_commas(result.windows), context));
  }
  return 0;
}

}  // namespace flashgrad::gpt::cli
