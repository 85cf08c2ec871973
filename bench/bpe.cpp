// Training a BPE, from reading the file to the last merge. The public API trains one only as part of a run, which also
// splits and encodes the text, so this file alone calls a function in `detail`.
#include <flashgrad/gpt/data/token_encoder.h>

#include "bench.h"

namespace flashgrad::bench {

void run_bpe(const Options& options) {
  for (const std::string& file : options.cases) {
    gpt::BpeVocabulary bpe;
    const double taken =
        seconds(cpu, [&] { bpe = gpt::detail::train_bpe(gpt::Text::read({file}), options.vocabulary); });
    const int64_t tokens = gpt::Tokenizer(bpe).encode(gpt::Text::read({file})).numel();
    print({{"file", file}, {"train_s", taken}, {"tokens", tokens}}, options.json);
  }
}

}  // namespace flashgrad::bench
