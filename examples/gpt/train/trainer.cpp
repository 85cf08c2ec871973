#include "../trainer.h"

#include <flashgrad/flashgrad.h>
#include <fmt/format.h>

#include "../config/hardware.h"
#include "../data/batches.h"

namespace flashgrad::gpt {
namespace {

/// The run's seed itself draws the weights. Stream 0 cuts batches, and stream 1 drops out.
uint64_t stream_seed(const Settings& settings, uint64_t stream) {
  return static_cast<uint64_t>(settings.seed) + (stream + 1) * 0x9E3779B97F4A7C15U;
}

using Roles = std::vector<std::pair<Tensor, Role>>;

/// Under LoRA the base never learns. Otherwise a parameter that is frozen now may yet be thawed.
Tensors learned_in(const LanguageModel& model) {
  Tensors all = model.parameters();
  if (model.config().lora > 0) std::erase_if(all, [](const Tensor& parameter) { return !parameter.requires_grad(); });
  return all;
}

Roles roles_in(const LanguageModel& model) {
  Roles roles;
  for (const Tensor& parameter : learned_in(model)) roles.emplace_back(parameter, model.role(parameter));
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

std::unique_ptr<nn::Optimizer> make_muon(const Roles& roles, const Settings& s, Device device) {
  // Muon's own choice leaves the tensor cores idle on a card without bfloat16.
  const bool in_float16 = device == cuda && s.dtype == name(float16) && !device_info(cuda).fast_bfloat16;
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
                       .row_blocks = row_blocks,
                       .dtype = in_float16 ? std::optional(float16) : std::nullopt}});
  }
  return s.optimizer != "muon" || groups.empty() ? nullptr : std::make_unique<nn::Muon>(groups);
}

}  // namespace

Trainer::Trainer(LanguageModel& model, const Settings& settings, const Tensor& tokens)
    : Trainer(model, settings, detail::Passages(tokens)) {}

Trainer::Trainer(LanguageModel& model, const Settings& settings, const detail::Passages& passages)
    : model_(model),
      settings_(settings),
      dtype_(choose_dtype(settings.dtype, model.device())),
      has_items_(passages.are_items()),
      is_padded_(passages.stay_whole()),
      separates_items_(has_items_ && !model.packs_items()),
      captured_(capture()) {
  settings_.model = model.config();
  settings_.check();
  batches_ = detail::make_batches(passages, settings_, stream_seed(settings, 0), model.device());
  const int processes = distributed::world_size();
  if (settings.batch < settings.accumulate * processes) {
    throw Error(fmt::format("--batch {} is too small for {} process(es) with --accumulate {}: it must be at least {}",
                            settings.batch, processes, settings.accumulate, settings.accumulate * processes));
  }

  if (!detail::keeps_bfloat16(settings_, model.device())) model.to(dtype_ == float64 ? float64 : float32);
  model.train();
  for (const auto kernel :
       {AttentionKernel::simple, AttentionKernel::tensor_core, AttentionKernel::hopper, AttentionKernel::turing}) {
    if (settings.attention_kernel == name(kernel)) model.force_attention_kernel(kernel);
  }
  model.checkpoint_activations(settings.checkpoint_activations);
  const Roles roles = roles_in(model);
  if (auto adamw = make_adamw(roles, settings_)) optimizers_["adamw"] = std::move(adamw);
  if (auto muon = make_muon(roles, settings_, model.device())) optimizers_["muon"] = std::move(muon);
  if (optimizers_.empty()) throw Error("Trainer: the model has no parameters");
  if (dtype_ == float16) scaler_.emplace(model.device());
  set_steps(settings.steps);
  for (auto& [name, optimizer] : optimizers_) optimizer->set_schedule([this](int64_t step) { return schedule_(step); });
  default_generator().set_state({.seed = stream_seed(settings, 1)});
  replicas_.emplace(learned_in(model));
}

Trainer::~Trainer() = default;

/// The host packs items, so they are the step's argument. Separate ones change its shapes from step to step.
CapturedStep Trainer::capture() {
  const CaptureOptions options{.device = model_.device(), .enabled = !separates_items_};
  if (has_items_) return CapturedStep([this](const Tensor& batch) { return step_on(batch); }, options);
  return CapturedStep([this] { return uncaptured_step(); }, options);
}

Tensor Trainer::step() { return has_items_ ? captured_(batches_->next()) : captured_(); }
Tensor Trainer::uncaptured_step() { return step_on(batches_->next()); }

Tensor Trainer::step_on(const Tensor& batch) {
  const int64_t rows = settings_.batch;
  const int64_t parts = distributed::world_size() * settings_.accumulate;

  const Generator::State draws = default_generator().state();
  model_.zero_grad();
  Tensor loss;
  for (int64_t turn = 0; turn < settings_.accumulate; ++turn) {
    const int64_t part = distributed::rank() * settings_.accumulate + turn;
    const Tensor share = backward_through(slice(batch, 1, rows * part / parts, rows * (part + 1) / parts), batch,
                                          turn + 1 == settings_.accumulate);
    const Fusion off(false);  // scalars are not worth a compiler's run
    loss = loss.defined() ? loss + share : share;
  }
  const Tensor overflowed = scaler_ ? scaler_->unscale(model_.parameters()) : Tensor();
  if (settings_.optimizer == "muon" && settings_.clip > 0) nn::clip_grad_norm(model_.parameters(), settings_.clip);
  for (auto& [name, optimizer] : optimizers_) scaler_ ? optimizer->step_unless(overflowed) : optimizer->step();
  // Processes separate their items into unlike numbers of passes, but a checkpoint has one count of draws for all.
  if (separates_items_) default_generator().set_state({draws.seed, draws.draws + (1 << 24)});
  return loss;
}

Tensor Trainer::loss_of(const Tensor& rows) const {
  const Autocast autocast(dtype_);
  const Tensors r = unbind(rows, 0);
  if (!has_items_) return model_.loss(r[0], r[1]);
  return separates_items_ ? model_.LanguageModel::packed_loss(r[0], r[1], r[2]) : model_.packed_loss(r[0], r[1], r[2]);
}

Tensor Trainer::backward_through(const Tensor& rows, const Tensor& batch, bool last) {
  Tensor loss = loss_of(rows), scaled;
  const bool is_whole = rows.size(1) == settings_.batch;
  const double weight = static_cast<double>(rows.size(1)) / static_cast<double>(settings_.batch);
  {
    const Fusion off(false);  // scalars are not worth a compiler's run
    if (is_padded_ && !is_whole) {
      // Every target weighs the same, though some rows have more padding than others.
      const auto filled_share = [&](const Tensor& x) { return mean(to(select(x, 0, 1) >= 0, loss.dtype())); };
      loss = loss * (filled_share(rows) / filled_share(batch));
    }
    scaled = scaler_ ? (*scaler_)(loss) : loss;
    // The processes' gradients are averaged, so each scales its own up by their number.
    if (!is_whole) scaled = scaled * (weight * distributed::world_size());
  }
  last ? replicas_->backward(scaled) : backward(scaled);
  return is_whole ? detach(loss) : detach(loss) * weight;
}

double Trainer::lr() const { return settings_.lr * schedule_(optimizers_.begin()->second->steps_taken()); }

double Trainer::loss_scale() const { return scaler_ ? scaler_->scale().item() : 1; }

void Trainer::set_steps(int64_t steps) {
  const int64_t warmup = settings_.warmup;
  steps = std::max(steps, warmup + 1);
  schedule_ = settings_.schedule == "cosine"
                  ? nn::cosine_schedule({.steps = steps, .warmup = warmup, .final_factor = 0.1})
                  : nn::linear_schedule({.steps = steps, .warmup = warmup, .decay_share = 0.7});
}

StateDict Trainer::optimizer_state() const {
  StateDict state;
  const auto add = [&](const std::string& name, const StateDict& own) {
    for (const auto& [key, tensor] : own) state[fmt::format("{}.{}", name, key)] = tensor;
  };
  for (const auto& [name, optimizer] : optimizers_) add(name, optimizer->state_dict());
  if (scaler_) add("scaler", scaler_->state_dict());
  return state;
}

void Trainer::store_draws(Progress& progress) const {
  progress.batch_draws = batches_->position();
  progress.dropout_draws = default_generator().state().draws;
}

void Trainer::restore(StateDict optimizer_state, const Progress& progress) {
  const auto take = [&](const std::string& name) {
    StateDict own;
    for (auto& entry : optimizer_state) {
      if (entry.first.starts_with(name + ".")) own[entry.first.substr(name.size() + 1)] = std::move(entry.second);
    }
    return own;
  };
  for (auto& [name, optimizer] : optimizers_) optimizer->load_state_dict(take(name));
  // A run that turns to float16 has no scale yet.
  if (const StateDict own = take("scaler"); scaler_ && !own.empty()) scaler_->load_state_dict(own);
  batches_->seek(progress.batch_draws);
  default_generator().set_state({default_generator().state().seed, progress.dropout_draws});
}

}  // namespace flashgrad::gpt
