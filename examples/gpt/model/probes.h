// Stand-ins for a model, which a trial can use without touching the run's own.
#pragma once

#include <flashgrad/ops/normalization.h>

#include "layer_attention.h"

namespace flashgrad::gpt::detail {

/// While it lives, the module's weights are disturbed as training would disturb them, since a projection that starts at
/// zero hides what flows through it. They are put back, as a user's modules may share tensors.
class TrialWeights {
 public:
  explicit TrialWeights(const nn::Module& module);
  ~TrialWeights();
  TrialWeights(const TrialWeights&) = delete;
  TrialWeights& operator=(const TrialWeights&) = delete;

  /// Gives the next pass the buffers that the first one had, and the seed's first draws.
  void rewind(uint64_t seed) const;
  /// Changes the weights by a little more than float32's rounding.
  void nudge() const;

 private:
  /// Each tensor with a copy of its first values.
  using Saved = std::vector<std::pair<Tensor, Tensor>>;

  Saved parameters_;
  Saved buffers_;
};

/// A Gpt's attention layers without the rest of it, which treats each token on its own.
class AttentionProbe : public nn::Module {
 public:
  static constexpr int64_t vocabulary = 64;

  AttentionProbe(const ModelConfig& config, Device device);

  /// The sum of the layers' results. `positions` pack the rows with items.
  Tensor operator()(const Tensor& ids, const Tensor& positions = {}) const;

 private:
  ModelConfig config_;
  std::optional<RotaryOptions> rotary_;
  // What each token gives the layers.
  Tensor inputs_;
  Tensor qkv_;
  std::vector<const LayerAttention*> layers_;
};

ModelConfig without_dropout(ModelConfig config);

/// In float64, with 0 for whatever is not finite or stands for a mask.
Tensor ordinary_values(const Tensor& x);
double largest_magnitude(const Tensor& x);

}  // namespace flashgrad::gpt::detail
