#include "model_registry.h"

#include <flashgrad/flashgrad.h>

#include "../model.h"
#include "architectures.h"
#include "code_checks.h"
#include "registry.h"

namespace flashgrad::gpt {
namespace {

/// Copies the leading rows and columns that both tensors have.
void copy_overlap(Tensor to, Tensor from) {
  for (int dim = 0; dim < to.dim(); ++dim) {
    const int64_t shared = std::min(from.size(dim), to.size(dim));
    from = narrow(from, dim, 0, shared);
    to = narrow(to, dim, 0, shared);
  }
  copy_(to, from);
}

}  // namespace

detail::Registry<ModelKind>& detail::model_registry() {
  static Registry<ModelKind> registry(
      "--architecture",
      {{.name = "gpt2", .help = "learned positions, LayerNorm, GELU", .base = "gpt2", .size = size_of_gpt},
       {.name = "modern", .help = "RoPE, RMSNorm, squared ReLU", .base = "modern", .size = size_of_gpt},
       {.name = "llama", .help = "RoPE, RMSNorm with weights, SwiGLU", .base = "llama", .size = size_of_gpt}});
  return registry;
}

bool register_model(ModelKind kind) {
  const auto refuse = [&](const char* why) { throw Error("register_model: \"" + kind.name + "\" " + why); };
  // The built-in models cannot be replaced: they are other models' bases, and Hugging Face models load as them.
  if (detail::model_registry().is_built_in(kind.name)) refuse("is taken");
  const bool has_parts = kind.attention || kind.mlp || kind.block || kind.stack || kind.loss;
  if (kind.make && (has_parts || !kind.base.empty())) refuse("has `make`, so it cannot also have a `base` or parts");
  if (!kind.make && !detail::model_registry().is_built_in(kind.base))
    refuse("needs either a `base` of gpt2, modern or llama, or `make`");
  detail::model_registry().add(std::move(kind));
  return true;
}

std::vector<ModelKind> model_kinds() { return detail::model_registry().rows(); }

std::unique_ptr<LanguageModel> make_model(const ModelConfig& config, Device device) {
  if (config.is_gpt()) return std::make_unique<Gpt>(config, device);
  config.check();
  std::unique_ptr<LanguageModel> model = detail::model_registry().at(config.architecture_name()).make(config);
  // A checkpoint stores the model's configuration, and must be able to build it again from that.
  if (model == nullptr || model->config() != config)
    throw Error("--architecture " + config.registered_name +
                " must make a model of the configuration that it is given");
  model->to(device);
  return model;
}

std::unique_ptr<LanguageModel> make_model(const ModelConfig& config, StateDict weights, Device device,
                                          bool keep_bfloat16) {
  if (config.is_gpt()) return std::make_unique<Gpt>(Gpt::adopt(config, std::move(weights), {device, keep_bfloat16}));
  std::unique_ptr<LanguageModel> model = make_model(config, device);
  const auto is_wide = [&](const auto& parameter) {
    return weights.contains(parameter.first) && weights.at(parameter.first).dtype() == float64;
  };
  if (std::ranges::any_of(model->named_parameters(), is_wide)) model->to(float64);
  model->load_weights(weights);
  return model;
}

bool detail::is_in_a_part(const std::string& weight_name) {
  return weight_name.starts_with("blocks.") || weight_name.starts_with("stack.") || weight_name.starts_with("loss.");
}

std::unique_ptr<LanguageModel> detail::make_tuned_model(const ModelConfig& config, const LanguageModel& source,
                                                        Device device, const TuningOptions& options) {
  StateDict given = source.weights_for(config);
  const ModelConfig& old = source.config();
  const bool has_same_parts = config.registered_name == old.registered_name;
  const bool has_same_rows =
      config.vocabulary == old.vocabulary && (config.has_rope() || config.context == old.context);
  if (config.is_gpt() && has_same_parts && has_same_rows) {
    if (options.spare_source) {
      for (auto& [name, weight] : given) weight = clone(detach(weight));
    }
    return std::make_unique<Gpt>(
        Gpt::adopt(config, std::move(given), {device, options.keep_bfloat16, /*allow_missing=*/true}));
  }

  std::unique_ptr<LanguageModel> model = make_model(config, device);
  const NoGrad no_grad;
  for (const auto& [name, weight] : model->weights()) {
    if (!given.contains(name)) continue;
    // A replaced part may reuse a name for a matrix of another shape. That one keeps its fresh initialisation.
    if (has_same_parts || !is_in_a_part(name) || given.at(name).shape() == weight.shape())
      copy_overlap(weight, given.at(name));
  }
  return model;
}

ModelSize model_size(const ModelConfig& config) {
  const ModelKind& kind = detail::model_registry().at(config.architecture_name());
  if (kind.size) return kind.size(config);
  if (config.is_gpt()) return detail::size_of_gpt(config);
  const auto forked = detail::fork_rng();
  const auto parameters = static_cast<double>(detail::count_weights(*make_model(config)));
  const auto logits = static_cast<double>(config.vocabulary);
  return {parameters, parameters, logits, logits};
}

}  // namespace flashgrad::gpt
