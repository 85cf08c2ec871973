// The training loop, and its step: batch, forward, backward, update; and now and then, evaluate and save.
//
// Under mpirun every process runs all of this, on its own rows of each batch, as with PyTorch's DDP.
#include <flashgrad/flashgrad.h>

#include "findings.h"
#include "recorder.h"

namespace flashgrad::gpt {

// One step

/// On a GPU, `captured_` records `train_on` as a CUDA graph, and from then on replays that instead of running the C++.
/// On a CPU it simply calls it.
Tensor Trainer::step() {
  if (!has_items_) return unpack(captured_());  // Random sequences are cut on the device, inside the graph.
  const Batch batch = loader_->next();          // Short texts, or "items", are packed into rows by the host.
  return unpack(captured_(batch.ids, batch.targets, batch.positions));
}

CapturedStep Trainer::capture() {
  const CaptureOptions options{.device = model_.device(), .enabled = !separates_items_};
  if (!has_items_) return CapturedStep([this] { return train_on(loader_->next()); }, options);
  const auto on_items = [this](const Tensor& ids, const Tensor& targets, const Tensor& positions) {
    return train_on({ids, targets, positions});
  };
  return CapturedStep(on_items, options);
}

/// Returns this process's share of the losses.
Tensor Trainer::train_on(const Batch& batch) {
  const Generator::State draws = default_generator().state();
  model_.zero_grad();

  // Gradient accumulation. The batch is the whole job's, and each process takes `accumulate` micro-batches of it.
  const int64_t micro_batches = distributed::world_size() * settings_.accumulate;
  Tensor total;
  for (int64_t micro_step = 0; micro_step < settings_.accumulate; ++micro_step) {
    const int64_t index = distributed::rank() * settings_.accumulate + micro_step;
    const Batch micro_batch =
        batch.slice(batch.rows() * index / micro_batches, batch.rows() * (index + 1) / micro_batches);
    const double share = static_cast<double>(micro_batch.rows()) / static_cast<double>(batch.rows());

    const Tensor losses = weighted(pack(forward(micro_batch)), micro_batch, batch);
    backward(losses, share, /*is_last=*/micro_step + 1 == settings_.accumulate);

    const Fusion off(false);  // Fusing ops on scalars would gain less than compiling their kernel costs.
    const Tensor part = share == 1 ? detach(losses) : detach(losses) * share;
    total = total.defined() ? total + part : part;
  }

  update();
  align_draws(draws);
  return total;
}

/// The mean cross-entropy, and any auxiliary losses that parts of the model add, as for balancing experts.
TrainingLosses Trainer::forward(const Batch& batch) const {
  const Autocast mixed_precision(dtype_);
  return model_.training_losses(batch);
}

void Trainer::backward(const Tensor& losses, double share, bool is_last) {
  Tensor loss = losses;
  {
    const Fusion off(false);
    if (loss.dim() > 0) loss = sum(loss);  // the main loss and the auxiliary ones
    if (scaler_) loss = (*scaler_)(loss);  // In float16, small gradients would underflow.
    // The processes' gradients will be averaged, not summed, so each scales its own up by their number.
    if (share != 1) loss = loss * (share * distributed::world_size());
  }
  // Gradients add up from one backward to the next. The last also averages them over the processes.
  is_last ? data_parallel_->backward(loss) : flashgrad::backward(loss);
}

/// The optimizers are AdamW alone, or Muon for the blocks' matrices and AdamW for the rest. Each follows the schedule
/// of the learning rate by its own count of steps.
void Trainer::update() {
  const Tensor overflowed = scaler_ ? scaler_->unscale(model_.parameters()) : Tensor();
  if (settings_.clip > 0 && !optimizers_.clip_themselves) nn::clip_grad_norm(model_.parameters(), settings_.clip);
  for (auto& [name, optimizer] : optimizers_.by_name) scaler_ ? optimizer->step_unless(overflowed) : optimizer->step();
}

// The loop

namespace detail {
namespace {

double validation_loss(LanguageModel& model, const Evaluator& evaluator) {
  model.eval();
  const auto [sum, tokens] = evaluator.measure(model, distributed::rank(), distributed::world_size());
  model.train();
  return distributed::all_reduce(sum) / distributed::all_reduce(static_cast<double>(tokens));
}

}  // namespace

/// `pace` has the clock and listens for Ctrl-C. `recorder` writes the log and the checkpoints.
void train_loop(Plan& run, Trainer& trainer, const Evaluator& evaluator, Pace& pace, Recorder& recorder) {
  const Settings& settings = run.info.settings;
  Progress& progress = run.info.progress;

  while (progress.step < settings.steps && !pace.should_stop()) {
    // Reading a loss waits for the GPU, so a burst of steps is queued first. It ends where anything falls due.
    std::vector<QueuedStep> burst(pace.begin_burst());
    for (QueuedStep& step : burst) {
      step.lr = trainer.lr();
      step.loss = trainer.step();
      step.auxiliary_losses = trainer.auxiliary_losses();
    }
    std::vector<Metric> metrics = pace.end_burst(burst);  // each step's loss and time, as numbers
    trainer.set_steps(settings.steps);                    // With --minutes, `pace` moves the end to fit the time.

    for (Metric& metric : metrics) {
      check_train_loss(metric, run.info);  // The checks throw Diverged.
      progress.step = metric.step;
      if (progress.step % settings.eval_every == 0 || progress.step == settings.steps) {
        metric.val_loss = validation_loss(*run.model, evaluator);
        check_val_loss(metric, run.info);
      }
      progress.val_loss = metric.val_loss;
      recorder.log(metric);
      if (metric.val_loss && *metric.val_loss < recorder.best_val_loss()) recorder.save(Which::best);
    }

    check_loss_scale(trainer.loss_scale(), run.info);
    if (progress.step == settings.steps || pace.should_stop() || pace.should_save()) recorder.save(Which::last);
  }
}

}  // namespace detail
}  // namespace flashgrad::gpt
