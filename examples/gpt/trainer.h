// The training step, with nothing of files or reporting.
#pragma once

#include <flashgrad/autograd/captured_step.h>
#include <flashgrad/nn/data_parallel.h>
#include <flashgrad/nn/loss_scaler.h>
#include <flashgrad/nn/optimizer.h>

#include "checkpoint.h"

namespace flashgrad::gpt {

namespace detail {
class Batches;
class Passages;
}  // namespace detail

/// In a job of several processes, each takes its share of every batch. It seeds the default generator, from which
/// dropout draws.
class Trainer {
 public:
  /// `tokens` [count] may have any integer dtype. The model must outlive the trainer.
  Trainer(LanguageModel& model, const Settings& settings, const Tensor& tokens);
  Trainer(LanguageModel& model, const Settings& settings, const detail::Passages& passages);
  ~Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// Cuts a batch and updates the model, without waiting for a GPU. Returns this process's share of the batch's loss.
  Tensor step();
  /// The same, without a CUDA graph.
  Tensor uncaptured_step();

  /// AdamW's rate in the next step, before any group's own factor.
  double lr() const;
  /// What the next step multiplies its loss by: 1, except in float16. It waits for a GPU.
  double loss_scale() const;
  /// Stretches or shrinks the schedule so that it ends after `steps`.
  void set_steps(int64_t steps);

  /// With the weights, these are all that the next steps depend on.
  StateDict optimizer_state() const;
  void store_draws(Progress& progress) const;
  void restore(StateDict optimizer_state, const Progress& progress);

 private:
  CapturedStep capture();
  Tensor step_on(const Tensor& batch);
  Tensor loss_of(const Tensor& rows) const;
  Tensor backward_through(const Tensor& rows, const Tensor& batch, bool last);

  LanguageModel& model_;
  Settings settings_;
  DType dtype_;
  bool has_items_;
  bool is_padded_;
  bool separates_items_;  ///< for a model that cannot pack them
  std::unique_ptr<detail::Batches> batches_;
  nn::Schedule schedule_;
  std::map<std::string, std::unique_ptr<nn::Optimizer>> optimizers_;
  std::optional<nn::LossScaler> scaler_;  ///< in float16
  std::optional<nn::DataParallel> replicas_;
  CapturedStep captured_;
};

}  // namespace flashgrad::gpt
