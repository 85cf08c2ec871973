// The registry behind --optimizer. docs/extending.md is the guide.
//
// An optimizer is registered apart from any model, so it works with every architecture, and a run that it trained can
// be sampled and exported without its code. Only resuming needs that.
#pragma once

#include <flashgrad/nn/optimizer.h>

#include "../language_model.h"
#include "settings.h"

namespace flashgrad::gpt {

/// A parameter group, with the hyperparameters that the built-in optimizer would get.
struct ParameterGroup {
  Tensors parameters;
  double lr = 0;  ///< the peak, which the run's schedule scales
  double weight_decay = 0;
  int64_t row_blocks = 1;  ///< for `make_for_matrices`: each matrix stacks this many equal ones
};

/// What an OptimizerKind's factories are given. The trainer applies the schedule and gradient clipping.
struct OptimizerSite {
  const Settings& settings;
  std::vector<ParameterGroup> groups;
};

using OptimizerFactory = std::function<std::unique_ptr<nn::Optimizer>(const OptimizerSite&)>;

/// The built-in factories, for a kind that keeps one of them.
std::unique_ptr<nn::Optimizer> make_adamw(const OptimizerSite& site);
std::unique_ptr<nn::Optimizer> make_muon(const OptimizerSite& site);

struct OptimizerKind {
  std::string name;
  std::string help;
  std::vector<Setting> settings{};  ///< custom flags, read with `site.settings.setting<T>(name)`
  /// Replaces AdamW, at --lr. If it is empty, AdamW is used.
  OptimizerFactory make{};
  /// Replaces Muon for the blocks' matrices, at --muon-lr. If it is empty, `make` gets those too.
  OptimizerFactory make_for_matrices{};
};

/// Call it before any run starts. It replaces a built-in optimizer of the same name. It returns true, so that it can
/// initialise a variable at file scope.
bool register_optimizer(OptimizerKind kind);
/// The built-in ones, and then those that were registered.
std::vector<OptimizerKind> optimizer_kinds();

namespace detail {
/// Throws, with the choices, if this program lacks it.
const OptimizerKind& optimizer_kind(const std::string& name);

struct Optimizers {
  std::map<std::string, std::unique_ptr<nn::Optimizer>> by_name;  ///< as a checkpoint names their state
  bool clip_themselves = false;                                   ///< true for AdamW alone, in its kernel
};
Optimizers make_optimizers(const LanguageModel& model, const Settings& settings);

/// The parameters to give the optimizers. Frozen ones are included, since they may be unfrozen later, except under
/// LoRA.
Tensors learned_parameters(const LanguageModel& model);
}  // namespace detail

}  // namespace flashgrad::gpt
