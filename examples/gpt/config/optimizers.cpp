#include "optimizers.h"

#include "../model/registry.h"

namespace flashgrad::gpt {
namespace {

detail::Registry<OptimizerKind>& optimizer_registry() {
  static detail::Registry<OptimizerKind> registry("--optimizer",
                                                  {{.name = "adamw", .help = "AdamW for every parameter"},
                                                   {.name = "muon",
                                                    .help = "Muon for the blocks' matrices, and AdamW for the rest",
                                                    .make_for_matrices = make_muon}});
  return registry;
}

bool is_adamw_alone(const Settings& settings) {
  const OptimizerKind& kind = detail::optimizer_kind(settings.optimizer);
  return !kind.make && !kind.make_for_matrices;
}

// A checkpoint stores the optimizers' state in the order of the groups and their parameters, so that order is part of
// its format.

/// The groups for a single optimizer: parameters with weight decay, and then the rest.
std::vector<ParameterGroup> group_all(const LanguageModel& model, const Settings& s) {
  ParameterGroup decayed{.lr = s.lr, .weight_decay = s.weight_decay};
  ParameterGroup others{.lr = s.lr};
  for (const Tensor& parameter : detail::learned_parameters(model))
    (model.role(parameter).kind == Role::other ? others : decayed).parameters.push_back(parameter);
  return {decayed, others};
}

/// The groups that Muon does not train: the embeddings, each at its own rate, and then the rest.
std::vector<ParameterGroup> group_non_matrices(const LanguageModel& model, const Settings& s) {
  std::vector<ParameterGroup> groups;
  ParameterGroup others{.lr = s.lr};
  double last_factor = 0;
  for (const Tensor& parameter : detail::learned_parameters(model)) {
    const Role role = model.role(parameter);
    if (role.kind == Role::other) others.parameters.push_back(parameter);
    if (role.kind != Role::embedding) continue;
    if (groups.empty() || role.lr_factor != last_factor) groups.push_back({.lr = s.lr * role.lr_factor});
    groups.back().parameters.push_back(parameter);
    last_factor = role.lr_factor;
  }
  groups.push_back(others);
  return groups;
}

std::vector<ParameterGroup> group_matrices(const LanguageModel& model, const Settings& s) {
  std::map<int64_t, Tensors, std::greater<>> by_row_blocks;
  for (const Tensor& parameter : detail::learned_parameters(model)) {
    const Role role = model.role(parameter);
    if (role.kind == Role::matrix) by_row_blocks[role.row_blocks].push_back(parameter);
  }
  std::vector<ParameterGroup> groups;
  groups.reserve(by_row_blocks.size());
  for (const auto& [row_blocks, matrices] : by_row_blocks)
    groups.push_back({matrices, s.muon_lr, s.weight_decay, row_blocks});
  return groups;
}

}  // namespace

std::unique_ptr<nn::Optimizer> make_adamw(const OptimizerSite& site) {
  const double clip = is_adamw_alone(site.settings) ? site.settings.clip : 0;
  std::vector<nn::AdamW::Group> groups;
  groups.reserve(site.groups.size());
  for (const ParameterGroup& group : site.groups) {
    groups.push_back(
        {group.parameters, {.lr = group.lr, .beta2 = 0.99, .weight_decay = group.weight_decay, .max_grad_norm = clip}});
  }
  return std::make_unique<nn::AdamW>(groups);
}

std::unique_ptr<nn::Optimizer> make_muon(const OptimizerSite& site) {
  const Settings& s = site.settings;
  // On a GPU without bfloat16, Muon's default dtype would not use the tensor cores.
  const Device device = site.groups.at(0).parameters.at(0).device();
  const bool in_float16 =
      device == cuda && choose_dtype(s.dtype, device) == float16 && !device_info(cuda).fast_bfloat16;
  std::vector<nn::Muon::Group> groups;
  groups.reserve(site.groups.size());
  for (const ParameterGroup& group : site.groups) {
    groups.push_back({group.parameters,
                      {.lr = group.lr,
                       .momentum = s.muon_momentum,
                       .weight_decay = group.weight_decay,
                       .iterations = static_cast<int>(s.muon_iterations),
                       .row_blocks = group.row_blocks,
                       .dtype = in_float16 ? std::optional(float16) : std::nullopt}});
  }
  return std::make_unique<nn::Muon>(groups);
}

bool register_optimizer(OptimizerKind kind) {
  if (!kind.make && !kind.make_for_matrices)
    throw Error("register_optimizer: \"" + kind.name + "\" has neither `make` nor `make_for_matrices`");
  optimizer_registry().add(std::move(kind));
  return true;
}

std::vector<OptimizerKind> optimizer_kinds() { return optimizer_registry().rows(); }

const OptimizerKind& detail::optimizer_kind(const std::string& name) { return optimizer_registry().at(name); }

std::vector<Setting> detail::declared_optimizer_settings(const std::string& name) {
  return optimizer_registry().settings_of(name);
}

Tensors detail::learned_parameters(const LanguageModel& model) {
  Tensors all = model.parameters();
  if (model.config().lora > 0) std::erase_if(all, [](const Tensor& parameter) { return !parameter.requires_grad(); });
  return all;
}

detail::Optimizers detail::make_optimizers(const LanguageModel& model, const Settings& settings) {
  const OptimizerKind& kind = optimizer_kind(settings.optimizer);
  Optimizers made{.clip_themselves = is_adamw_alone(settings)};
  const auto add = [&](const std::string& name, const OptimizerFactory& make, std::vector<ParameterGroup> groups) {
    std::erase_if(groups, [](const ParameterGroup& group) { return group.parameters.empty(); });
    if (groups.empty()) return;
    made.by_name[name] = make({settings, std::move(groups)});
    if (made.by_name[name] == nullptr) throw Error("--optimizer " + kind.name + " made no optimizer");
  };
  const auto groups = kind.make_for_matrices ? group_non_matrices(model, settings) : group_all(model, settings);
  kind.make ? add("own", kind.make, groups) : add("adamw", make_adamw, groups);
  if (kind.make_for_matrices)
    add(optimizer_registry().is_built_in(kind.name) ? "muon" : "own_matrices", kind.make_for_matrices,
        group_matrices(model, settings));
  if (made.by_name.empty()) throw Error("Trainer: the model has no parameters");
  return made;
}

}  // namespace flashgrad::gpt
