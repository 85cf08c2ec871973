// How a Trainer is set up, stored and restored. Its step is in loop.cpp.
#include "../trainer.h"

#include <flashgrad/flashgrad.h>

#include "../data/tokens.h"
#include "../util/strings.h"

namespace flashgrad::gpt {
namespace {

/// The run's seed initialises the weights. Stream 0 samples the batches, and stream 1 is for dropout.
uint64_t stream_seed(const Settings& settings, uint64_t stream) {
  return static_cast<uint64_t>(settings.seed) + (stream + 1) * 0x9E3779B97F4A7C15U;
}

}  // namespace

Trainer::Trainer(LanguageModel& model, const Settings& settings, const Tensor& tokens)
    : Trainer(model, settings, detail::Tokens(tokens)) {}

Trainer::Trainer(LanguageModel& model, const Settings& settings, const detail::Tokens& tokens)
    : model_(model),
      settings_(settings),
      dtype_(choose_dtype(settings.dtype, model.device())),
      has_items_(tokens.are_items()),
      is_padded_(tokens.stay_whole()),
      separates_items_(has_items_ && !model.packs_items()),
      captured_(capture()) {
  settings_.model = model.config();
  settings_.check();
  loader_ =
      detail::make_loader(tokens, {settings.batch, model.config().context, stream_seed(settings, 0), model.device()});
  const int processes = distributed::world_size();
  if (settings.batch < settings.accumulate * processes)
    fail("--batch {} is too small for {} process(es) with --accumulate {}: it must be at least {}", settings.batch,
         processes, settings.accumulate, settings.accumulate * processes);

  if (!detail::keeps_bfloat16(settings_, model.device())) model.to(dtype_ == float64 ? float64 : float32);
  model.train();
  for (const auto kernel :
       {AttentionKernel::simple, AttentionKernel::tensor_core, AttentionKernel::hopper, AttentionKernel::turing}) {
    if (settings.attention_kernel == name(kernel)) model.force_attention_kernel(kernel);
  }
  model.checkpoint_activations(settings.checkpoint_activations);
  optimizers_ = detail::make_optimizers(model, settings_);
  if (dtype_ == float16) scaler_.emplace(model.device());
  set_steps(settings.steps);
  for (auto& [name, optimizer] : optimizers_.by_name)
    optimizer->set_schedule([this](int64_t step) { return schedule_(step); });
  default_generator().set_state({.seed = stream_seed(settings, 1)});
  data_parallel_.emplace(detail::learned_parameters(model));
}

CapturedStep Trainer::capture() {
  // Unpacked items have different shapes in every step, which a CUDA graph cannot replay.
  const CaptureOptions options{.device = model_.device(), .enabled = !separates_items_};
  if (!has_items_) return CapturedStep([this] { return train_on(loader_->next()); }, options);
  const auto on_items = [this](const Tensor& ids, const Tensor& targets, const Tensor& positions) {
    return train_and_align_draws({ids, targets, positions});
  };
  return CapturedStep(on_items, options);
}

Tensor Trainer::uncaptured_step() { return unstack_losses(train_and_align_draws(loader_->next())); }

Tensor Trainer::stack_losses(const TrainingLosses& losses) {
  Tensors all = {losses.main};
  for (const auto& [name, loss] : losses.auxiliary) all.push_back(loss);
  const auto same_name = [](const auto& a, const auto& b) { return a.first == b.first; };
  if (has_stacked_ && !std::ranges::equal(losses.auxiliary, auxiliary_losses_, same_name))
    throw Error("add_loss must be given the same names in every step; add 0 where there is nothing to add");
  if (!std::exchange(has_stacked_, true)) {
    for (const auto& [name, loss] : losses.auxiliary) auxiliary_losses_[name];
  }
  return all.size() == 1 ? losses.main : stack(all);
}

Tensor Trainer::unstack_losses(const Tensor& losses) {
  if (auxiliary_losses_.empty()) return losses;
  for (int64_t i = 1; auto& [name, loss] : auxiliary_losses_) loss = select(losses, 0, i++);
  return select(losses, 0, 0);
}

// Reweights a micro-batch's mean loss, so that every real target counts equally however the padding is spread.
Tensor Trainer::corrected_for_padding(const Tensor& loss, const Batch& micro_batch, const Batch& batch) const {
  if (!is_padded_ || micro_batch.rows() == batch.rows()) return loss;
  const Fusion off(false);
  const auto filled_share = [&](const Batch& rows) { return mean(to(rows.targets >= 0, loss.dtype())); };
  return loss * (filled_share(micro_batch) / filled_share(batch));
}

// With unpacked items, the ranks make different numbers of forward passes, and so their dropout RNG counters drift
// apart. A checkpoint stores one counter for all, so each step advances it by a fixed amount, larger than any step
// needs.
Tensor Trainer::train_and_align_draws(const Batch& batch) {
  constexpr uint64_t draws_in_a_step = 1 << 24;
  const Generator::State before = default_generator().state();
  Tensor losses = train_on(batch);
  if (separates_items_) default_generator().set_state({before.seed, before.draws + draws_in_a_step});
  return losses;
}

double Trainer::lr() const { return settings_.lr * schedule_(optimizers_.by_name.begin()->second->steps_taken()); }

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
  for (const auto& [name, optimizer] : optimizers_.by_name) add(name, optimizer->state_dict());
  if (scaler_) add("scaler", scaler_->state_dict());
  return state;
}

void Trainer::store_draws(Progress& progress) const {
  progress.batch_draws = loader_->position();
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
  for (auto& [name, optimizer] : optimizers_.by_name) optimizer->load_state_dict(take(name));
  // A run that switches to float16 on resuming has no stored loss scale.
  if (const StateDict own = take("scaler"); scaler_ && !own.empty()) scaler_->load_state_dict(own);
  loader_->seek(progress.batch_draws);
  default_generator().set_state({default_generator().state().seed, progress.dropout_draws});
}

}  // namespace flashgrad::gpt
