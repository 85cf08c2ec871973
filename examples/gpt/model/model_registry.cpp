#include "../model_registry.h"

#include <flashgrad/flashgrad.h>
#include <fmt/format.h>

#include "../model.h"
#include "architecture.h"
#include "registry.h"

namespace flashgrad::gpt {
namespace {

constexpr std::array built_in_architectures = {Architecture::gpt2, Architecture::modern};

std::map<std::string, ModelKind>& registered_models() {
  static std::map<std::string, ModelKind> kinds;
  return kinds;
}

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

ModelSize model_size(const ModelConfig& config) {
  if (config.architecture != Architecture::registered) return detail::size_of_gpt(config);
  const ModelKind* kind = detail::find_model_kind(config);
  if (kind != nullptr && kind->size) return kind->size(config);
  const TrialDraws trial;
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

void detail::try_out(LanguageModel& model) {
  const ModelConfig& config = model.config();
  const std::string culprit = "--architecture " + config.architecture_name();
  if (model.parameters().empty()) throw Error(culprit + " has no parameters to train");

  const TrialDraws trial;
  const NoGrad no_grad;
  const bool training = model.training();
  model.eval();
  // The batch and the time differ, so that a model which swaps them is caught.
  const int64_t time = std::min<int64_t>(config.context, 3);
  const Tensor ids = zeros({time == 2 ? 3 : 2, time}, {int64, model.device()});
  model.LanguageModel::next_logits(ids);
  KvCache cache;
  const Tensor next = model.next_logits(ids, &cache);
  if (!next.defined() || next.shape() != Shape{ids.size(0), config.vocabulary}) {
    throw Error(culprit + " must give [batch, vocabulary] from next_logits");
  }
  if (cache.length != 0 && cache.length != time) {
    throw Error(culprit + " must add the tokens that it caches to the cache's length, or leave that at 0");
  }
  model.train(training);
}

}  // namespace flashgrad::gpt
