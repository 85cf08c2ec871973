// The names that --optimizer takes. docs/own-models.md is the guide.
#pragma once

#include <flashgrad/nn/optimizer.h>

#include "../language_model.h"
#include "settings.h"

namespace flashgrad::gpt {

/// Parameters that are to be trained alike, with what our own optimizer would give them.
struct ParameterGroup {
  Tensors parameters;
  double lr = 0;  ///< the peak, which the run's schedule scales
  double weight_decay = 0;
  int64_t row_blocks = 1;  ///< in Muon's place: each matrix is this many equal ones, stacked
};

/// What an optimizer is wanted for.
struct OptimizerSite {
  const Settings& settings;
  std::vector<ParameterGroup> groups;
};

using OptimizerFactory = std::function<std::unique_ptr<nn::Optimizer>(const OptimizerSite&)>;

/// Ours, for a kind that keeps one of them.
std::unique_ptr<nn::Optimizer> make_adamw(const OptimizerSite& site);
std::unique_ptr<nn::Optimizer> make_muon(const OptimizerSite& site);

struct OptimizerKind {
  std::string name;
  std::string help;
  std::vector<Setting> settings{};
  /// Takes AdamW's place, at --lr. Without it, AdamW stays.
  OptimizerFactory make{};
  /// Takes the blocks' matrices, at --muon-lr. Without it, `make` gets those too.
  OptimizerFactory make_for_matrices{};
};

/// Call it before any run starts. It returns true, so that it can initialise a variable at file scope.
bool register_optimizer(OptimizerKind kind);
/// Ours, and then those that were registered.
std::vector<OptimizerKind> optimizer_kinds();

namespace detail {
/// Throws, with the choices, if this program lacks it.
const OptimizerKind& optimizer_kind(const std::string& name);

struct Optimizers {
  std::map<std::string, std::unique_ptr<nn::Optimizer>> by_name;  ///< as a checkpoint names their state
  bool clip_themselves = false;                                   ///< AdamW alone does, which saves a pass
};
Optimizers make_optimizers(const LanguageModel& model, const Settings& settings);

/// Under LoRA the base never learns. Otherwise a parameter that is frozen now may yet be thawed.
Tensors learned_parameters(const LanguageModel& model);
}  // namespace detail

}  // namespace flashgrad::gpt
