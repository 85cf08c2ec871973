#include "trainer.h"

#include <flashgrad/flashgrad.h>
#include <fmt/format.h>

#include "hardware.h"

namespace flashgrad::gpt {
namespace {

/// The run's seed itself draws the weights. Stream 0 cuts batches, and stream 1 drops out.
uint64_t stream_seed(const Settings& settings, uint64_t stream) {
  return static_cast<uint64_t>(settings.seed) + (stream + 1) * 0x9E3779B97F4A7C15U;
}

enum class Role : unsigned char { embedding, head, packed_matrix, matrix, other };

Tensors parameters_in(const Gpt& model, std::initializer_list<Role> roles) {
  const auto role_of = [](const std::string& name, const Tensor& parameter) {
    if (parameter.dim() != 2 || name.find(".attention.") != std::string::npos) return Role::other;
    if (name.starts_with("blocks.")) return name.ends_with("qkv.weight") ? Role::packed_matrix : Role::matrix;
    return name == "head.weight" ? Role::head : Role::embedding;
  };
  Tensors found;
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (std::find(roles.begin(), roles.end(), role_of(name, parameter)) != roles.end()) found.push_back(parameter);
  }
  return found;
}

std::unique_ptr<nn::Optimizer> make_adamw(const Gpt& model, const Settings& s) {
  const bool alone = s.optimizer == "adamw";
  std::vector<nn::AdamW::Group> groups;
  const auto group = [&](std::initializer_list<Role> roles, double factor, double decay) {
    const nn::AdamWOptions options{
        .lr = s.lr * factor, .beta2 = 0.99, .weight_decay = decay, .max_grad_norm = alone ? s.clip : 0};
    if (Tensors members = parameters_in(model, roles); !members.empty()) groups.push_back({members, options});
  };
  if (alone) {
    group({Role::embedding, Role::head, Role::packed_matrix, Role::matrix}, 1, s.weight_decay);
  } else {
    // The modern embeddings are of size 1 and the output layer starts at 0, so each wants a rate of its own.
    group({Role::embedding}, s.model.architecture == Architecture::modern ? 5 : 1, 0);
    group({Role::head}, 1.0 / 3, 0);
  }
  group({Role::other}, 1, 0);
  return std::make_unique<nn::AdamW>(groups);
}

std::unique_ptr<nn::Optimizer> make_muon(const Gpt& model, const Settings& s) {
  const auto group = [&](Role role, int64_t row_blocks) {
    return nn::Muon::Group{parameters_in(model, {role}),
                           {.lr = s.muon_lr,
                            .momentum = s.muon_momentum,
                            .weight_decay = s.weight_decay,
                            .iterations = static_cast<int>(s.muon_iterations),
                            .row_blocks = row_blocks}};
  };
  return std::make_unique<nn::Muon>(std::vector{group(Role::packed_matrix, 3), group(Role::matrix, 1)});
}

}  // namespace

Trainer::Trainer(Gpt& model, const Settings& settings, const Tensor& tokens)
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
  optimizers_["adamw"] = make_adamw(model, settings_);
  if (settings.optimizer == "muon") optimizers_["muon"] = make_muon(model, settings_);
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
  if (optimizers_.size() > 1 && settings_.clip > 0) nn::clip_grad_norm(model_.parameters(), settings_.clip);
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

double Trainer::lr() const { return settings_.lr * schedule_(optimizers_.at("adamw")->steps_taken()); }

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

void Trainer::restore(const StateDict& optimizer_state, const Progress& progress) {
  for (auto& [name, optimizer] : optimizers_) {
    StateDict own;
    for (const auto& [key, tensor] : optimizer_state) {
      if (key.starts_with(name + ".")) own[key.substr(name.size() + 1)] = tensor;
    }
    optimizer->load_state_dict(own);
  }
  batches_.set_state({batches_.state().seed, progress.batch_draws});
  default_generator().set_state({default_generator().state().seed, progress.dropout_draws});
}

}  // namespace flashgrad::gpt
