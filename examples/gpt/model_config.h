#pragma once

#include <cstdint>
#include <string>

namespace flashgrad::gpt {

enum class Architecture : unsigned char {
  /// Learned positions, LayerNorm, GELU, and an output layer tied to the embedding.
  gpt2,
  /// Rotary positions on normalised queries and keys, RMSNorm, squared ReLU, and an output layer of its own.
  modern,
};

constexpr const char* name(Architecture architecture) { return architecture == Architecture::gpt2 ? "gpt2" : "modern"; }

struct ModelConfig {
  int64_t vocabulary = 0;
  int64_t layers = 4;
  int64_t heads = 4;
  int64_t width = 128;
  int64_t context = 64;
  Architecture architecture = Architecture::gpt2;
  bool bias = false;                 ///< in the blocks' linear layers and in every LayerNorm
  double dropout = 0;                ///< on the embeddings and both residual branches
  double attention_dropout = 0;      ///< on the attention weights
  std::string attention = "causal";  ///< a name from attention_registry.h, as in "window:128"

  /// Throws, naming the setting and its value, unless a model can have this shape.
  void check() const;
  /// The elements of the model's matrices, which is nearly all of its parameters.
  double matrix_elements() const;
};

}  // namespace flashgrad::gpt
