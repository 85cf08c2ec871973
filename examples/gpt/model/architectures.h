// Our architectures are one model, put together from different parts.
#pragma once

#include <flashgrad/nn/layers.h>

#include "model_registry.h"

namespace flashgrad::gpt::detail {

/// Beyond it, the loss may take the logits in chunks.
inline constexpr int64_t largest_small_vocabulary = 1024;

struct Parts {
  std::function<std::unique_ptr<nn::Norm>()> make_norm;
  /// Between the perceptron's layers. With none it is gated, as SwiGLU.
  Activation activation = Activation::gelu;
  /// Without rotary positions, they are learned.
  std::optional<RotaryOptions> rotary;
  std::optional<double> score_scale;
  bool normalizes_embeddings = false;
  bool tied = true;          ///< whether the embedding is also the output layer
  bool cache_grows = false;  ///< with use, instead of having room for the context from the start
  /// Where the weights will be drawn, unless they will be given.
  std::optional<Device> drawn_on;

  // The deviations that weights are drawn with: the embeddings', and those of the matrices that read from the residual
  // stream and write to it.
  double embedding_deviation = 0;
  double reading_deviation = 0;
  double writing_deviation = 0;
  Role tokens_role;

  /// Their parameters are still to be filled.
  nn::Linear make_linear(int64_t inputs, int64_t outputs, bool bias) const;
  nn::Embedding make_embedding(int64_t count, int64_t width) const;
  Tensor unwritten(const Shape& shape) const;
};

Parts parts_of(const ModelConfig& config, std::optional<Device> drawn_on = {});

/// Throws, naming the flags, unless the heads fit the width.
void check_gpt_shape(const ModelConfig& config);
/// Leaves out vectors, and whatever a LayerAttention adds.
ModelSize size_of_gpt(const ModelConfig& config);

}  // namespace flashgrad::gpt::detail
