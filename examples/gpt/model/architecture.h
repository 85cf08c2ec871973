// Our architectures are one model, put together from different parts.
#pragma once

#include <flashgrad/nn/layers.h>

#include "../model_registry.h"

namespace flashgrad::gpt::detail {

struct Parts {
  std::function<std::unique_ptr<nn::Norm>()> make_norm;
  Activation activation = Activation::gelu;
  /// Rotary positions on normalised queries and keys, and normalised embeddings. Otherwise positions are learned.
  bool rotary = false;
  bool tied = true;  ///< whether the embedding is also the output layer

  // The deviations that weights are drawn with: the embeddings', and those of the matrices that read from the residual
  // stream and write to it.
  double embedding_deviation = 0;
  double reading_deviation = 0;
  double writing_deviation = 0;
  Role tokens_role;
};

Parts parts_of(const ModelConfig& config);

/// Throws, naming the flags, unless the heads fit the width.
void check_gpt_shape(const ModelConfig& config);
/// Leaves out vectors, and whatever a LayerAttention adds.
ModelSize size_of_gpt(const ModelConfig& config);

}  // namespace flashgrad::gpt::detail
