// The names that --architecture takes. docs/own-models.md is the guide.
#pragma once

#include "parts.h"

namespace flashgrad::gpt {

/// What a model costs. Runs choose their size and steps by it, and refuse early what cannot fit.
struct ModelSize {
  double parameters = 0;
  double multiply_adds = 0;  ///< of a forward pass, for each token
  /// The fewest elements that training keeps for each token, without and with --checkpoint-activations.
  double activations = 0;
  double checkpointed_activations = 0;
};

template <class P>
using PartFactory = std::function<std::unique_ptr<P>(const Site&)>;

/// The usual factory, as in `.mlp = make_part<Experts>`.
template <class P>
std::unique_ptr<P> make_part(const Site& site) {
  return std::make_unique<P>(site);
}

/// Either one of our GPTs with some parts replaced, which needs `base`, or a whole model, which needs `make`.
struct ModelKind {
  std::string name;
  std::string help;
  std::string base{};  ///< "gpt2", "modern" or "llama"
  std::vector<Setting> settings;

  /// Builds a whole model on the CPU, drawing its weights from the default generator.
  std::function<std::unique_ptr<LanguageModel>(const ModelConfig&)> make;
  /// Without it, a GPT counts as its base does, so that a run gives both the same size and steps. A whole model is
  /// built and counted, at one multiply-add for each parameter.
  std::function<ModelSize(const ModelConfig&)> size;

  // Each part that is left out is the base's.
  PartFactory<Attention> attention{};
  PartFactory<Mlp> mlp{};
  PartFactory<Block> block{};
  PartFactory<Stack> stack{};
  PartFactory<Loss> loss{};
};

/// Call it before any thread builds a model. It returns true, so that it can initialise a variable at file scope.
bool register_model(ModelKind kind);
/// Ours, and then those that were registered.
std::vector<ModelKind> model_kinds();

/// A new model of the configuration's architecture.
std::unique_ptr<LanguageModel> make_model(const ModelConfig& config, Device device = cpu);
/// The same with what its `weights` gave. A GPT takes their very memory, and a Llama may leave them in bfloat16.
std::unique_ptr<LanguageModel> make_model(const ModelConfig& config, StateDict weights, Device device = cpu,
                                          bool keep_bfloat16 = false);
ModelSize model_size(const ModelConfig& config);

namespace detail {
bool is_in_a_part(const std::string& weight_name);

struct TuningOptions {
  bool keep_bfloat16 = false;
  bool spare_source = false;  ///< otherwise the new model may take the source's memory, and change it
};
/// A model that starts from `source`. Whatever that lacks, such as the rows of new tokens, is drawn as usual.
std::unique_ptr<LanguageModel> make_tuned_model(const ModelConfig& config, const LanguageModel& source, Device device,
                                                const TuningOptions& options);

/// Throws, naming the culprit, unless a model of this configuration has something to learn, gives results of the right
/// shapes, does not see the future, and gives the same once saved or from the cache. Our own code is not run.
void try_out(const ModelConfig& config, Device device);
/// Whether a trial shows that the two give the same logits from the same seed, in training and in eval mode.
bool build_same_model(const ModelConfig& config, const ModelConfig& other);
}  // namespace detail

}  // namespace flashgrad::gpt
