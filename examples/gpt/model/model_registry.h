// The names that --architecture takes. docs/own-models.md is the guide.
#pragma once

#include "../language_model.h"

namespace flashgrad::gpt {

/// What a model costs. Runs choose their size and steps by it, and refuse early what cannot fit.
struct ModelSize {
  double parameters = 0;
  double multiply_adds = 0;  ///< of a forward pass, for each token
  /// The fewest elements that training keeps for each token, without and with --checkpoint-activations.
  double activations = 0;
  double checkpointed_activations = 0;
};

struct ModelKind {
  std::string name;
  std::string help;
  std::vector<OwnSetting> settings;
  /// Builds the model on the CPU, drawing its weights from the default generator.
  std::function<std::unique_ptr<LanguageModel>(const ModelConfig&)> make;
  /// Optional. Without it a model is built and counted, at one multiply-add for each parameter.
  std::function<ModelSize(const ModelConfig&)> size;
};

/// Call it before any thread builds a model. It returns true, so that it can initialise a variable at file scope.
bool register_model(ModelKind kind);
/// Those that were registered, in the order of their names.
std::vector<ModelKind> model_kinds();

/// A new model of the configuration's architecture, ours or a registered one.
std::unique_ptr<LanguageModel> make_model(const ModelConfig& config, Device device = cpu);
/// The same with what its `weights` gave.
std::unique_ptr<LanguageModel> make_model(const ModelConfig& config, const StateDict& weights, Device device = cpu);
ModelSize model_size(const ModelConfig& config);

namespace detail {
struct TuningOptions {
  bool keep_bfloat16 = false;
  bool spare_source = false;  ///< otherwise the new model may take the source's memory, and change it
};
/// A model that starts from `source`. New tokens have weights as they are drawn, as does
/// whatever else the source lacks.
std::unique_ptr<LanguageModel> make_tuned_model(const ModelConfig& config, const LanguageModel& source, Device device,
                                                const TuningOptions& options);
/// Sets the architecture from what --architecture takes, whether or not this program has it.
void set_architecture(ModelConfig& config, const std::string& text);
/// As in "gpt2|modern|own".
std::string architecture_choices();
/// Null for our own architectures, and for a name that this program lacks.
const ModelKind* find_model_kind(const ModelConfig& config);
/// Throws unless this program has the architecture, and it can take the configuration's shape.
void check_architecture(const ModelConfig& config);
/// Throws unless the model has something to learn, gives results of the right shapes and does not see the future. Our
/// own architectures with our own attention are known to, and are not run.
void try_out(LanguageModel& model);
/// Whether a trial shows that the two give the same logits from the same seed, in training and in eval mode.
bool build_same_model(const ModelConfig& config, const ModelConfig& other);
}  // namespace detail

}  // namespace flashgrad::gpt
