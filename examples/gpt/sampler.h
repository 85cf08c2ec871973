// Generation. Several threads may generate from one model at once, as long as none changes it.
#pragma once

#include "data/tokenizer.h"
#include "model.h"

namespace flashgrad::gpt {

struct SampleOptions {
  int64_t tokens = 500;           ///< the most to generate
  double temperature = 0.8;       ///< 0 always takes the likeliest token
  int64_t top_k = 0;              ///< draws among the k likeliest tokens; 0 among all
  double top_p = 1;               ///< then among the fewest likeliest tokens whose probabilities reach this
  std::vector<std::string> stop;  ///< the text ends just before the first of these
  uint64_t seed = 0;
  bool cache = true;  ///< the KV cache; without it, each token reruns the whole sequence
  /// Divides the logit of each token that the prompt or the text already has, or multiplies it if it is negative.
  double repetition_penalty = 1;

  /// Throws, naming the option and its value, unless each is in range.
  void check() const;
};

/// Gets each new piece of text, and returns whether to go on. A piece is whole characters, unless the tokens are bytes.
using TextSink = std::function<bool(std::string_view)>;

/// The text that follows `prompt`, from a model in eval mode. It also ends at the tokenizer's end-of-text token.
///
/// The model sees the prompt's last `context` tokens, and then each new token. When the context is full, its older half
/// is dropped and generation goes on, with or without the cache.
std::string generate(const LanguageModel& model, const Tokenizer& tokenizer, std::string_view prompt,
                     const SampleOptions& options = {}, const TextSink& sink = {});

/// The same on token ids, for a prompt of at least one. It ignores `options.stop`; return false from `sink` to stop.
std::vector<int64_t> generate_ids(const LanguageModel& model, std::vector<int64_t> prompt,
                                  const SampleOptions& options = {}, const std::function<bool(int64_t)>& sink = {});

}  // namespace flashgrad::gpt
