// What is learned of a user's code by running a copy of it on made-up tokens.
#pragma once

#include <flashgrad/ops/normalization.h>
#include <flashgrad/tensor/generator.h>
#include "layer_attention.h"
#include "model_registry.h"

namespace flashgrad::gpt::detail {

/// While it lives, what is drawn from the default generator does not count.
class TrialDraws {
 public:
  TrialDraws() = default;
  ~TrialDraws() { default_generator().set_state(before_); }
  TrialDraws(const TrialDraws&) = delete;
  TrialDraws& operator=(const TrialDraws&) = delete;

 private:
  Generator::State before_ = default_generator().state();
};

/// Whether this is one of the attentions that our tests put through both trials, so that a run need not.
bool is_tested_attention(const std::string& text);

/// Throws, naming the model or the attention, if a prediction depends on later tokens.
void check_no_look_ahead(const ModelConfig& config, Device device);

/// Whether a Gpt's attention gives an item the same alone as anywhere in a packed row. False if the context is too long
/// to try.
bool attention_keeps_items_apart(const ModelConfig& config, Device device);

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
