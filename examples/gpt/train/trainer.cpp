#include "../trainer.h"

#include <flashgrad/flashgrad.h>
#include <fmt/format.h>

#include "hardware.h"

namespace flashgrad::gpt {
namespace {

/// The run's seed itself draws the weights. Stream 0 cuts batches, and stream 1 drops out.
uint64_t stream_seed(const Settings& settings, uint64_t stream) {
  return static_cast<uint64_t>(settings.seed) + (stream + 1) * 0x9E3779B97F4A7C15U;
}

using Roles = std::vector<std::pair<Tensor, Role>>;

Roles roles_in(const LanguageModel& model) {
  Roles roles;
  for (const Tensor& parameter : model.parameters()) roles.emplace_back(parameter, model.role(parameter));
  return roles;
}

// A checkpoint's moments follow the order of the groups, so that order is part of its format.

std::unique_ptr<nn::Optimizer> make_adamw(const Roles& roles, const Settings& s) {
  const bool alone = s.optimizer == "adamw";
  const auto options = [&](double factor, double decay) {
    return nn::AdamWOptions{
        .lr = s.lr * factor, .beta2 = 0.99, .weight_decay = decay, .max_grad_norm = alone ? s.clip : 0};
  };
  std::vector<nn::AdamW::Group> groups;
  Tensors others;
  double factor = 0;
  for (const auto& [parameter, role] : roles) {
    if (role.kind == Role::other) {
      others.push_back(parameter);
    } else if (alone || role.kind == Role::embedding) {
      const double before = std::exchange(factor, alone ? 1 : role.lr_factor);
      if (groups.empty() || factor != before) groups.push_back({{}, options(factor, alone ? s.weight_decay : 0)});
      groups.back().parameters.push_back(parameter);
    }
  }
  if (!others.empty()) groups.push_back({others, options(1, 0)});
  return groups.empty() ? nullptr : std::make_unique<nn::AdamW>(groups);
}

std::unique_ptr<nn::Optimizer> make_muon(const Roles& roles, const Settings& s) {
  std::map<int64_t, Tensors, std::greater<>> by_row_blocks;
  for (const auto& [parameter, role] : roles) {
    if (role.kind == Role::matrix) by_row_blocks[role.row_blocks].push_back(parameter);
  }
  std::vector<nn::Muon::Group> groups;
  groups.reserve(by_row_blocks.size());
  for (const auto& [row_blocks, matrices] : by_row_blocks) {
    groups.push_back({matrices,
                      {.lr = s.muon_lr,
                       .momentum = s.muon_momentum,
                       .weight_decay = s.weight_decay,
                       .iterations = static_cast<int>(s.muon_iterations),
                       .row_blocks = row_blocks}});
  }
  return s.optimizer != "muon" || groups.empty() ? nullptr : std::make_unique<nn::Muon>(groups);
}

}  // namespace

Trainer::Trainer(LanguageModel& model, const Settings& settings, const Tensor& tokens)
    : model_(model),
      settings_(settings),
      dtype_(choose_dtype(settings.dtype, model.device())),
      tokens_(to(tokens, model.device())),
      batches_(stream_seed(settings, 0)),
      captured_([this] { return uncaptured_step(); }, {.device = model.device()}) {
  settings_.model = model.config();
  settings_.check();
  const int64_t context = settings_.model.context;
  if (tokens.dim() != 1 || tokens.numel() <= context) {
    throw Error(fmt::format("Trainer: a context of {} needs tokens [{}] or longer, not {}", context, context + 1,
                            to_string(tokens.shape())));
  }
  const int processes = distributed::world_size();
  if (settings.batch < settings.accumulate * processes) {
    throw Error(fmt::format("--batch {} is too small for {} process(es) with --accumulate {}: it must be at least {}",
                            settings.batch, processes, settings.accumulate, settings.accumulate * processes));
  }
  const Tensor positions = arange(context, {.device = model.device()});
  offsets_ = unsqueeze(stack({positions, positions + 1}), 1);

  model.to(dtype_ == float64 ? float64 : float32);
  model.train();
  for (const auto kernel : {AttentionKernel::simple, AttentionKernel::tensor_core, AttentionKernel::hopper}) {
    if (settings.attention_kernel == name(kernel)) model.force_attention_kernel(kernel);
  }
  model.checkpoint_activations(settings.checkpoint_activations);
  const Roles roles = roles_in(model);
  if (auto adamw = make_adamw(roles, settings_)) optimizers_["adamw"] = std::move(adamw);
  if (auto muon = make_muon(roles, settings_)) optimizers_["muon"] = std::move(muon);
  if (optimizers_.empty()) throw Error("Trainer: the model has no parameters");
  set_steps(settings.steps);
  for (auto& [name, optimizer] : optimizers_) optimizer->set_schedule([this](int64_t step) { return schedule_(step); });
  default_generator().set_state({.seed = stream_seed(settings, 1)});
  replicas_.emplace(model.parameters());
}

Tensor Trainer::uncaptured_step() {
  // Every process draws the whole batch, so the data does not depend on how the batch is shared out.
  const int64_t batch = settings_.batch;
  const Tensor starts =
      randint(0, tokens_.numel() - settings_.model.context, {batch, 1}, {.device = model_.device()}, batches_);
  const int64_t parts = distributed::world_size() * settings_.accumulate;

  model_.zero_grad();
  Tensor loss;
  for (int64_t turn = 0; turn < settings_.accumulate; ++turn) {
    const int64_t part = distributed::rank() * settings_.accumulate + turn;
    const Tensor share = backward_through(slice(starts, 0, batch * part / parts, batch * (part + 1) / parts),
                                          turn + 1 == settings_.accumulate);
    loss = loss.defined() ? loss + share : share;
  }
  if (settings_.optimizer == "muon" && settings_.clip > 0) nn::clip_grad_norm(model_.parameters(), settings_.clip);
  for (auto& [name, optimizer] : optimizers_) optimizer->step();
  return loss;
}

Tensor Trainer::backward_through(const Tensor& starts, bool last) {
  const Tensor index = starts + offsets_;
  const Tensor windows = reshape(to(index_select(tokens_, 0, flatten(index)), int64), index.shape());
  Tensor loss;
  {
    const Autocast autocast(dtype_);
    loss = model_.loss(select(windows, 0, 0), select(windows, 0, 1));
  }
  if (starts.size(0) == settings_.batch) {
    replicas_->backward(loss);
    return detach(loss);
  }
  // The processes' gradients are averaged, so each scales its own up by their number.
  const double weight = static_cast<double>(starts.size(0)) / static_cast<double>(settings_.batch);
  const Tensor scaled = loss * (weight * distributed::world_size());
  last ? replicas_->backward(scaled) : backward(scaled);
  return detach(loss) * weight;
}

double Trainer::lr() const { return settings_.lr * schedule_(optimizers_.begin()->second->steps_taken()); }

void Trainer::set_steps(int64_t steps) {
  const int64_t warmup = settings_.warmup;
  steps = std::max(steps, warmup + 1);
  schedule_ = settings_.schedule == "cosine"
                  ? nn::cosine_schedule({.steps = steps, .warmup = warmup, .final_factor = 0.1})
                  : nn::linear_schedule({.steps = steps, .warmup = warmup, .decay_share = 0.7});
}

StateDict Trainer::optimizer_state() const {
  StateDict state;
  for (const auto& [name, optimizer] : optimizers_) {
    for (const auto& [key, tensor] : optimizer->state_dict()) state[fmt::format("{}.{}", name, key)] = tensor;
  }
  return state;
}

void Trainer::store_draws(Progress& progress) const {
  progress.batch_draws = batches_.state().draws;
  progress.dropout_draws = default_generator().state().draws;
}

void Trainer::restore(StateDict optimizer_state, const Progress& progress) {
  for (auto& [name, optimizer] : optimizers_) {
    StateDict own;
    for (auto& entry : optimizer_state) {
      if (entry.first.starts_with(name + ".")) own[entry.first.substr(name.size() + 1)] = std::move(entry.second);
    }
    optimizer->load_state_dict(std::move(own));
  }
  batches_.set_state({batches_.state().seed, progress.batch_draws});
  default_generator().set_state({default_generator().state().seed, progress.dropout_draws});
}

}  // namespace flashgrad::gpt
