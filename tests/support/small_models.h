#pragma once

#include <flashgrad/gpt/checkpoint.h>

#include <cmath>

#include "testing.h"

namespace flashgrad::test {

/// A small model in eval mode, with weights large enough that every part of it sways the logits.
inline gpt::Gpt random_model(const gpt::ModelConfig& config, Device device = cpu) {
  gpt::Gpt model(config, device);
  const Generator generator(7);
  StateDict weights = model.weights();
  for (auto& [name, weight] : weights) weight = 0.4 * randn(weight.shape(), {}, generator);
  model.load_weights(weights);
  model.eval();
  return model;
}

inline gpt::ModelConfig small_config(int64_t vocabulary) {
  return {.vocabulary = vocabulary, .layers = 2, .heads = 2, .width = 16, .context = 8};
}

inline gpt::Tokenizer tokenizer_of(const std::string& text) { return gpt::Tokenizer(gpt::Text::from_string(text)); }

inline std::string repeated(const std::string& text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) all += text;
  return all;
}

inline bool contains(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

/// `text` with the first `from`, which must be there, made `to`.
inline std::string replaced(std::string text, const std::string& from, const std::string& to) {
  return text.replace(text.find(from), from.size(), to);
}

}  // namespace flashgrad::test
