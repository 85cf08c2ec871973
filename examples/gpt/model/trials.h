// What is learned of a user's code by running a copy of the model on made-up tokens.
#pragma once

#include <flashgrad/tensor/generator.h>

#include "../util/strings.h"
#include "model_registry.h"

namespace flashgrad::gpt::detail {

/// While the result lives, the default generator has this seed, and what is drawn from it does not count afterwards.
inline AtScopeEnd draw_aside(uint64_t seed = 0) {
  const Generator::State before = default_generator().state();
  manual_seed(seed);
  return AtScopeEnd([before] { default_generator().set_state(before); });
}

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

/// Whether any of the model is a program's. Our tests put all of ours through the trials, so that a run need not.
bool has_own_code(const ModelConfig& config);
/// The flags that choose that code, for an error.
std::string name_own_code(const ModelConfig& config);
/// The same model, but smaller wherever it is ours and treats each token on its own.
ModelConfig config_for_trials(ModelConfig config);
ModelConfig without_dropout(ModelConfig config);

/// Throws, naming the model or the attention, if a prediction depends on later tokens.
void check_no_look_ahead(const ModelConfig& config, Device device);
/// Whether a Gpt gives an item the same losses alone as anywhere in a packed row. False if the context is too long to
/// try.
bool keeps_items_apart(const ModelConfig& config, Device device);

/// In float64, with 0 for whatever is not finite or stands for a mask.
Tensor ordinary_values(const Tensor& x);
double largest_magnitude(const Tensor& x);

}  // namespace flashgrad::gpt::detail
