// The training step. train/loop.cpp shows it.
#pragma once

#include <flashgrad/autograd/captured_step.h>
#include <flashgrad/nn/data_parallel.h>
#include <flashgrad/nn/loss_scaler.h>

#include "checkpoint.h"
#include "config/optimizers.h"
#include "config/presets.h"

namespace flashgrad::gpt {

/// Trains a model one step at a time. With several ranks, each takes its share of every batch. The constructor seeds
/// the default generator, which dropout uses.
class Trainer {
 public:
  /// `tokens` [count] may have any integer dtype. The model must outlive the trainer.
  Trainer(LanguageModel& model, const Settings& settings, const Tensor& tokens);
  Trainer(LanguageModel& model, const Settings& settings, const detail::Tokens& tokens);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// Trains on the next batch, without synchronising with the GPU. Returns this rank's share of the batch's loss.
  Tensor step();
  /// The same, without a CUDA graph.
  Tensor uncaptured_step();
  /// This rank's share of what the model gave to `add_loss` in the latest step.
  const std::map<std::string, Tensor>& auxiliary_losses() const { return auxiliary_losses_; }

  /// AdamW's rate in the next step, before any group's own factor.
  double lr() const;
  /// The loss scale of the next step: 1, except in float16. It synchronises with the GPU.
  double loss_scale() const;
  /// Stretches or shrinks the schedule so that it ends after `steps`.
  void set_steps(int64_t steps);

  /// For checkpoints. The next steps depend only on the weights, the optimizers' state, and the RNG counters of the
  /// data loader and of dropout, which `store_draws` records.
  StateDict optimizer_state() const;
  void store_draws(Progress& progress) const;
  void restore(StateDict optimizer_state, const Progress& progress);

 private:
  CapturedStep capture();
  Tensor train_on(const Batch& batch);
  TrainingLosses forward(const Batch& batch) const;
  void backward(const Tensor& loss, double share, bool is_last);
  void update();
  Tensor corrected_for_padding(const Tensor& loss, const Batch& micro_batch, const Batch& batch) const;
  /// A captured step returns one tensor, so the auxiliary losses are stacked after the main one.
  Tensor stack_losses(const TrainingLosses& losses);
  Tensor unstack_losses(const Tensor& losses);
  Tensor train_and_align_draws(const Batch& batch);

  LanguageModel& model_;
  Settings settings_;
  DType dtype_;
  bool has_items_;
  bool is_padded_;
  bool separates_items_;  ///< for a model that cannot pack them
  std::unique_ptr<detail::DataLoader> loader_;
  nn::Schedule schedule_;
  detail::Optimizers optimizers_;
  std::optional<nn::LossScaler> scaler_;  ///< in float16
  std::optional<nn::DataParallel> data_parallel_;
  CapturedStep captured_;
  std::map<std::string, Tensor> auxiliary_losses_;
  bool has_stacked_ = false;  ///< once true, the auxiliary losses' names are fixed
};

}  // namespace flashgrad::gpt
