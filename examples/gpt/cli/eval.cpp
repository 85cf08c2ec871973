#include <flashgrad/gpt/evaluation.h>
#include <flashgrad/gpt/hardware.h>
#include <flashgrad/gpt/phrasing.h>
#include <fmt/core.h>

#include <cmath>

#include "commands.h"

namespace flashgrad::gpt::cli {

int run(const EvalCommand& command) {
  if (command.data.empty()) throw Error("--data is needed: the files or folders of text to measure the loss on");
  const Encoding encoding = parse_encoding(command.encoding);
  const LoadedModel loaded = open_model(command.model);
  const Tokenizer& tokenizer = loaded.tokenizer;
  const Text text =
      Text::read({command.data.begin(), command.data.end()}, {.encoding = tokenizer.encoding_for(encoding)});
  for (const SkippedFile& file : text.skipped())
    fmt::print(stderr, "note: skipped {}: {}\n", file.path.string(), file.reason);

  const Tensor tokens = tokenizer.encode(text, {.replacement = command.replace_unseen});
  if (const auto unseen = tokenizer.unseen(text); !unseen.empty()) {
    fmt::print(stderr, "note: replaced characters that the model has not seen: {}\n", describe_characters(unseen));
  }
  const int64_t context = loaded.model.config().context;
  if (count_windows(tokens.numel(), context) == 0) {
    throw Error(fmt::format("{} has {} {}s, but the model's context of {} needs at least {}", text.name(),
                            tokens.numel(), tokenizer.unit(), context, context + 1));
  }

  const Evaluation result = evaluate(loaded.model, tokens);
  if (!std::isfinite(result.loss)) throw Error(loaded.path.string() + " gives a loss that is NaN or infinite");
  const double bits = result.loss / std::log(2.0);
  if (command.json) {
    fmt::print(R"({{"loss":{},"bits":{},"unit":"{}","windows":{},"tokens":{}}})"
               "\n",
               result.loss, bits, tokenizer.unit(), result.windows, result.windows * context);
  } else {
    fmt::print("loss {:.4f} nats a {} ({:.4f} bits, perplexity {:.2f}) over {} windows of {}\n", result.loss,
               tokenizer.unit(), bits, std::exp(result.loss), detail::with_commas(result.windows), context);
  }
  return 0;
}

}  // namespace flashgrad::gpt::cli
