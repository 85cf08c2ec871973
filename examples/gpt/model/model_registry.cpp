#include "model_registry.h"

#include <flashgrad/flashgrad.h>
#include <fmt/format.h>

#include "../model.h"
#include "architectures.h"
#include "registry.h"
#include "trials.h"

namespace flashgrad::gpt {
namespace {

constexpr std::array built_in_architectures = {Architecture::gpt2, Architecture::modern, Architecture::llama};

std::map<std::string, ModelKind>& registered_models() {
  static std::map<std::string, ModelKind> kinds;
  return kinds;
}

std::unique_ptr<LanguageModel> make_registered(const ModelConfig& config) {
  config.check();
  std::unique_ptr<LanguageModel> model = detail::find_model_kind(config)->make(config);
  // A checkpoint stores the model's configuration, and must be able to build it again from that.
  if (model == nullptr || to_json({.model = model->config()}) != to_json({.model = config})) {
    throw Error("--architecture " + config.registered_name +
                " must make a model of the configuration that it is given");
  }
  return model;
}

}  // namespace

bool register_model(ModelKind kind) {
  const std::string name = kind.name;
  ModelConfig config;
  detail::set_architecture(config, name);
  if (config.architecture != Architecture::registered || registered_models().contains(name)) {
    throw Error("register_model: \"" + name + "\" is taken");
  }
  if (name.empty() || name.find_first_of(",|") != std::string::npos) {
    throw Error("register_model: a name cannot be empty or hold \",\" or \"|\": \"" + name + "\"");
  }
  detail::check_kind("register_model", kind);
  registered_models().emplace(name, std::move(kind));
  return true;
}

std::vector<ModelKind> model_kinds() {
  std::vector<ModelKind> kinds;
  for (const auto& [name, kind] : registered_models()) kinds.push_back(kind);
  return kinds;
}

std::unique_ptr<LanguageModel> make_model(const ModelConfig& config, Device device) {
  if (config.architecture != Architecture::registered) return std::make_unique<Gpt>(config, device);
  std::unique_ptr<LanguageModel> model = make_registered(config);
  model->to(device);
  return model;
}

std::unique_ptr<LanguageModel> make_model(const ModelConfig& config, const StateDict& weights, Device device) {
  if (config.architecture != Architecture::registered) return std::make_unique<Gpt>(config, weights, device);
  std::unique_ptr<LanguageModel> model = make_model(config, device);
  const auto is_wide = [&](const auto& parameter) {
    return weights.contains(parameter.first) && weights.at(parameter.first).dtype() == float64;
  };
  if (std::ranges::any_of(model->named_parameters(), is_wide)) model->to(float64);
  model->load_weights(weights);
  return model;
}

std::unique_ptr<LanguageModel> detail::make_tuned_model(const ModelConfig& config, const LanguageModel& source,
                                                        Device device, const TuningOptions& options) {
  StateDict given = source.weights_for(config);
  const ModelConfig& old = source.config();
  const bool keeps_shapes = config.vocabulary == old.vocabulary &&
                            (config.architecture != Architecture::gpt2 || config.context == old.context);
  if (config.architecture != Architecture::registered && keeps_shapes) {
    if (options.spare_source) {
      for (auto& [name, weight] : given) weight = clone(detach(weight));
    }
    return std::make_unique<Gpt>(GptLoader::adopt(config, std::move(given), device, options.keep_bfloat16, true));
  }
  std::unique_ptr<LanguageModel> model = make_model(config, device);
  const NoGrad no_grad;
  const StateDict weights = model->weights();
  for (auto& [name, from] : given) {
    if (!weights.contains(name)) continue;
    Tensor to = weights.at(name);
    for (int dim = 0; dim < to.dim(); ++dim) {
      const int64_t shared = std::min(from.size(dim), to.size(dim));
      from = narrow(from, dim, 0, shared);
      to = narrow(to, dim, 0, shared);
    }
    copy_(to, from);
  }
  return model;
}

ModelSize model_size(const ModelConfig& config) {
  if (config.architecture != Architecture::registered) return detail::size_of_gpt(config);
  const ModelKind* kind = detail::find_model_kind(config);
  if (kind != nullptr && kind->size) return kind->size(config);
  const detail::TrialDraws trial;
  const auto parameters = static_cast<double>(detail::count_weights(*make_registered(config)));
  const auto logits = static_cast<double>(config.vocabulary);
  return {parameters, parameters, logits, logits};
}

double ModelConfig::matrix_elements() const { return model_size(*this).parameters; }

void detail::set_architecture(ModelConfig& config, const std::string& text) {
  const auto* ours = std::ranges::find(built_in_architectures, text, [](Architecture each) { return name(each); });
  const bool is_ours = ours != built_in_architectures.end();
  config.architecture = is_ours ? *ours : Architecture::registered;
  config.registered_name = is_ours ? "" : text;
}

std::string detail::architecture_choices() {
  std::string choices;
  for (const Architecture architecture : built_in_architectures) choices += name(architecture) + std::string("|");
  for (const auto& [name, kind] : registered_models()) choices += name + "|";
  choices.pop_back();
  return choices;
}

const ModelKind* detail::find_model_kind(const ModelConfig& config) {
  const auto found = registered_models().find(config.registered_name);
  return config.architecture == Architecture::registered && found != registered_models().end() ? &found->second
                                                                                               : nullptr;
}

void detail::check_architecture(const ModelConfig& config) {
  if (config.architecture != Architecture::registered) return check_gpt_shape(config);
  if (find_model_kind(config) != nullptr) return;
  throw Error(
      fmt::format("--architecture must be one of {}, not \"{}\"", architecture_choices(), config.registered_name));
}

}  // namespace flashgrad::gpt
