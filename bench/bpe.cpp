// Training a BPE, from reading the file to the last merge.
#include <flashgrad/gpt/data/token_encoder.h>

#include "bench.h"

namespace flashgrad::bench {
namespace {

void run(const Arguments& arguments) {
  if (arguments.cases.empty()) throw Error("bpe needs a text file");
  for (const std::string& file : arguments.cases) {
    gpt::BpeVocabulary bpe;
    const double taken =
        seconds(cpu, [&] { bpe = gpt::detail::train_bpe(gpt::Text::read({file}), arguments.count("size")); });
    Row()
        .text("file", file)
        .number("train_s", taken, 2)
        .number("tokens", static_cast<double>(gpt::Tokenizer(bpe).encode(gpt::Text::read({file})).numel()))
        .print(arguments);
  }
}

const bool registered = register_benchmark({
    .name = "bpe",
    .help = "Training a BPE, and how many tokens the text then has",
    .cases_help = "Text files",
    .flags = {{"size", "Tokens in the vocabulary", "8192"}},
    .run = run,
});

}  // namespace
}  // namespace flashgrad::bench
