// The names that --architecture takes. docs/extending.md is the guide.
#pragma once

#include "parts.h"

namespace flashgrad::gpt {

/// A model's costs. A run uses them to choose its size and steps, and to refuse early what cannot fit in memory. The
/// trainer takes costs and parameters' roles from the model, and never infers them from parameters' names.
struct ModelSize {
  double parameters = 0;
  double multiply_adds = 0;  ///< per token, in a forward pass
  /// A lower bound on the activations saved per token, in elements, without and with --checkpoint-activations.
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

/// Either a built-in GPT with some parts replaced (set `base`), or a whole custom model (set `make`). The first keeps
/// its base's flags and hyperparameters. The second gets those of gpt2, unless a preset is named.
struct ModelKind {
  std::string name;
  std::string help;
  std::string base{};             ///< "gpt2", "modern" or "llama"
  std::vector<Setting> settings;  ///< custom flags, read with `config.setting<T>(name)`

  /// Builds a whole model on the CPU, initialised from the default generator.
  std::function<std::unique_ptr<LanguageModel>(const ModelConfig&)> make;
  /// Optional. A GPT defaults to its base's costs, so that a run gives both the same size and steps. A whole model is
  /// built to count its parameters, and assumed to take one multiply-add for each.
  std::function<ModelSize(const ModelConfig&)> size;

  // Any number of parts may be replaced. Those that are left empty are the base's.
  PartFactory<Attention> attention{};
  PartFactory<Mlp> mlp{};
  PartFactory<Block> block{};
  PartFactory<Stack> stack{};
  PartFactory<Loss> loss{};
};

/// Call it before any thread builds a model. It throws if the name is taken. It returns true, so that it can initialise
/// a variable at file scope.
bool register_model(ModelKind kind);
/// The built-in ones, and then those that were registered.
std::vector<ModelKind> model_kinds();

/// A new model of the configuration's architecture.
std::unique_ptr<LanguageModel> make_model(const ModelConfig& config, Device device = cpu);
/// The same, from the result of `weights()`. A GPT uses those tensors without a copy, and a Llama may keep bfloat16.
std::unique_ptr<LanguageModel> make_model(const ModelConfig& config, StateDict weights, Device device = cpu,
                                          bool keep_bfloat16 = false);
ModelSize model_size(const ModelConfig& config);

namespace detail {
bool is_in_a_part(const std::string& weight_name);

struct TuningOptions {
  bool keep_bfloat16 = false;
  bool spare_source = false;  ///< otherwise the new model may take the source's memory, and change it
};
/// A model to fine-tune from `source`. Tensors are matched by name, and in a replaced part by shape too. Whatever
/// `source` lacks, such as the rows of new tokens, is initialised as usual.
std::unique_ptr<LanguageModel> make_tuned_model(const ModelConfig& config, const LanguageModel& source, Device device,
                                                const TuningOptions& options);

/// Checks custom code on a copy of the model, before a run writes anything. It throws, naming the flag that chose the
/// code, unless the model has parameters, returns the right shapes, is causal, and gives the same logits after a save
/// and load. Replaced parts must also give the same from the KV cache. A model with no custom code is not checked.
void check_custom_code(const ModelConfig& config, Device device);
/// Whether the two configs give identical logits from the same seed, in training and in eval mode.
bool build_same_model(const ModelConfig& config, const ModelConfig& other);
}  // namespace detail

}  // namespace flashgrad::gpt
