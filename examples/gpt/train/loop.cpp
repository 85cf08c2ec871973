// The training loop, and its step: batch, forward, backward, update; and now and then, evaluate and save.
//
// Under mpirun every rank runs all of this, on its own rows of each batch, as with PyTorch's DDP.
#include <flashgrad/flashgrad.h>

#include "findings.h"
#include "recorder.h"

namespace flashgrad::gpt {

// One step

/// Every rank gets the same global batch: ids and targets, both [rows, time]. It trains on its own rows, and returns
/// its share of the losses. On a GPU this is captured once as a CUDA graph, and later steps replay the graph.
Tensor Trainer::train_on(const Batch& batch) {
  model_.zero_grad();

  // Gradient accumulation. Unlike in nanoGPT, `accumulate` and the ranks split the batch, and do not enlarge it.
  const int64_t micro_batches = distributed::world_size() * settings_.accumulate;
  Tensor total;
  for (int64_t micro_step = 0; micro_step < settings_.accumulate; ++micro_step) {
    const int64_t index = distributed::rank() * settings_.accumulate + micro_step;
    const Batch micro_batch =
        batch.slice(batch.rows() * index / micro_batches, batch.rows() * (index + 1) / micro_batches);
    const double share = static_cast<double>(micro_batch.rows()) / static_cast<double>(batch.rows());

    Tensor losses = stack_losses(forward(micro_batch));          // the main loss, or [main, auxiliary...]
    losses = corrected_for_padding(losses, micro_batch, batch);  // so that every real target counts equally
    backward(losses, share, /*is_last=*/micro_step + 1 == settings_.accumulate);

    const Fusion fusion(false);  // Elementwise ops fuse by default, but a few scalars are not worth a JIT compile.
    const Tensor part = share == 1 ? detach(losses) : detach(losses) * share;
    total = total.defined() ? total + part : part;
  }

  update();
  return total;
}

/// Runs the `packed_loss` of model/gpt.cpp, and collects any auxiliary losses that the model adds, such as a
/// load-balancing loss. This is mixed precision: trainable weights stay in float32, and the matmuls run in `dtype_`.
TrainingLosses Trainer::forward(const Batch& batch) const {
  const Autocast mixed_precision(dtype_);
  return model_.training_losses(batch);
}

void Trainer::backward(const Tensor& losses, double share, bool is_last) {
  // The ranks' gradients will be averaged, not summed. So for equal micro-batches this is 1 / accumulate.
  const double factor = share * distributed::world_size();
  Tensor loss = losses;
  {
    const Fusion fusion(false);
    if (loss.dim() > 0) loss = sum(loss);  // the main loss and the auxiliary ones
    if (scaler_) loss = (*scaler_)(loss);  // Loss scaling, in float16 only: small gradients would underflow.
    if (factor != 1) loss = loss * factor;
  }
  // Gradients accumulate over the micro-batches. Only the last backward all-reduces them over the ranks.
  if (is_last) return data_parallel_->backward(loss);
  flashgrad::backward(loss);
}

/// The optimizers are AdamW alone, or Muon for the blocks' matrices and AdamW for the rest; config/optimizers.cpp says
/// what gets weight decay. Each looks up its learning rate (warmup, then decay) by its own step count. A step that is
/// skipped for a float16 overflow still counts.
void Trainer::update() {
  const Tensor overflowed = scaler_ ? scaler_->unscale(model_.parameters()) : Tensor();  // It also adapts the scale.
  // When it is the only optimizer, AdamW clips by the global norm in its own kernel, to read the gradients only once.
  if (settings_.clip > 0 && !optimizers_.clip_themselves) nn::clip_grad_norm(model_.parameters(), settings_.clip);
  for (auto& [name, optimizer] : optimizers_.by_name) scaler_ ? optimizer->step_unless(overflowed) : optimizer->step();
}

/// `captured_` runs `train_on`, or replays its CUDA graph. Returns the main loss; `auxiliary_losses()` has the rest.
Tensor Trainer::step() {
  // A long text is sampled at random offsets on the device, so `loader_->next()` is part of the captured step.
  if (!has_items_) return unstack_losses(captured_());
  const Batch batch = loader_->next();  // Short documents ("items") are packed into sequences on the host.
  return unstack_losses(captured_(batch.ids, batch.targets, batch.positions));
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

/// `pace` keeps the time and watches for Ctrl-C. `recorder` writes the log and the checkpoints, on rank 0.
void train_loop(Plan& run, Trainer& trainer, const Evaluator& evaluator, Pace& pace, Recorder& recorder) {
  const Settings& settings = run.info.settings;
  Progress& progress = run.info.progress;

  while (progress.step < settings.steps && !pace.should_stop()) {
    // Reading a loss synchronises with the GPU, so several steps (a burst) are queued before any is read. A burst never
    // runs past a step at which an evaluation or a save is due.
    std::vector<QueuedStep> burst(pace.begin_burst());
    for (QueuedStep& step : burst) {
      step.lr = trainer.lr();  // for the log
      step.loss = trainer.step();
      step.auxiliary_losses = trainer.auxiliary_losses();
    }
    std::vector<Metric> metrics = pace.end_burst(burst);  // each step's time, and its loss over all ranks
    trainer.set_steps(settings.steps);                    // With --minutes, `pace` moves the end to fit the time.

    for (Metric& metric : metrics) {
      check_train_loss(metric, run.info);  // The checks throw Diverged.
      progress.step = metric.step;
      if (progress.step % settings.eval_every == 0 || progress.step == settings.steps) {
        metric.val_loss = validation_loss(*run.model, evaluator);
        check_val_loss(metric, run.info);
      }
      progress.val_loss = metric.val_loss;  // Empty unless this step was evaluated; checkpoints store it.
      recorder.log(metric);
      if (metric.val_loss && *metric.val_loss < recorder.saved_best_loss()) recorder.save(Which::best);
    }

    check_loss_scale(trainer.loss_scale(), run.info);
    if (progress.step == settings.steps || pace.should_stop() || pace.should_save()) recorder.save(Which::last);
  }
}

}  // namespace detail
}  // namespace flashgrad::gpt
