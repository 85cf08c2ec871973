// Checks of custom model code, which run a copy of the model on random tokens.
#pragma once

#include <flashgrad/tensor/generator.h>

#include "../util/strings.h"
#include "model_registry.h"

namespace flashgrad::gpt::detail {

/// Seeds the default generator until the result is destroyed, and then restores its state, like torch.random.fork_rng.
inline AtScopeEnd fork_rng(uint64_t seed = 0) {
  const Generator::State before = default_generator().state();
  manual_seed(seed);
  return AtScopeEnd([before] { default_generator().set_state(before); });
}

/// Perturbs the module's weights while it lives, since a projection that starts at zero would hide a bug behind it. It
/// restores them afterwards, since a user's modules may share tensors.
class PerturbedWeights {
 public:
  explicit PerturbedWeights(const nn::Module& module);
  ~PerturbedWeights();
  PerturbedWeights(const PerturbedWeights&) = delete;
  PerturbedWeights& operator=(const PerturbedWeights&) = delete;

  /// Restores the buffers and reseeds the generator, so that the next forward pass repeats the first.
  void rewind(uint64_t seed) const;
  /// Changes the weights by a little more than float32's rounding.
  void nudge() const;

 private:
  /// Each tensor with a copy of its original values.
  using Saved = std::vector<std::pair<Tensor, Tensor>>;

  Saved parameters_;
  Saved buffers_;
};

/// Whether the model has custom code. The built-in code passes these checks in the tests, so runs skip them.
bool has_own_code(const ModelConfig& config);
/// The flags that choose that code, for an error.
std::string name_own_code(const ModelConfig& config);
/// A cheaper copy of the model: the vocabulary and the built-in MLP shrink, since they do not mix tokens.
ModelConfig config_for_checks(ModelConfig config);
ModelConfig without_dropout(ModelConfig config);

/// Throws, naming the model or the attention, if a prediction depends on later tokens.
void check_no_look_ahead(const ModelConfig& config, Device device);
/// Whether a Gpt gives an item the same losses alone as anywhere in a packed row. False if the context is above 2,048,
/// which is too long to check. When it is false, each item gets a padded row, and the step is not captured.
bool keeps_items_apart(const ModelConfig& config, Device device);

/// `x` in float64, with 0 in place of non-finite values and of those so large that they must be a mask.
Tensor unmasked_values(const Tensor& x);
double largest_magnitude(const Tensor& x);

}  // namespace flashgrad::gpt::detail
