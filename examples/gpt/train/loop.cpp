// The training loop, and its step: batch, forward, backward, update; and now and then, evaluate and save.
//
// Under mpirun every process runs all of this, on its own rows of each batch, as with PyTorch's DDP.
#include <flashgrad/flashgrad.h>

#include "findings.h"
#include "recorder.h"

namespace flashgrad::gpt {

// One step

/// Each process gets the same batch, of ids and their targets, both [rows, time]. It takes its own rows, and returns
/// its share of the losses. On a GPU this is recorded once as a CUDA graph, and then replayed without its C++.
Tensor Trainer::train_on(const Batch& batch) {
  model_.zero_grad();

  // Gradient accumulation. Unlike in nanoGPT, `accumulate` and more processes split the batch, and do not enlarge it.
  const int64_t micro_batches = distributed::world_size() * settings_.accumulate;
  Tensor total;
  for (int64_t micro_step = 0; micro_step < settings_.accumulate; ++micro_step) {
    const int64_t index = distributed::rank() * settings_.accumulate + micro_step;
    const Batch micro_batch =
        batch.slice(batch.rows() * index / micro_batches, batch.rows() * (index + 1) / micro_batches);
    const double share = static_cast<double>(micro_batch.rows()) / static_cast<double>(batch.rows());

    Tensor losses = stack_losses(forward(micro_batch));          // the main loss, or [main, auxiliary...]
    losses = corrected_for_padding(losses, micro_batch, batch);  // times its share of real tokens, over `share`
    backward(losses, share, /*is_last=*/micro_step + 1 == settings_.accumulate);

    const Fusion fusion(false);  // Ops fuse by default. For a few scalars, that is not worth compiling a kernel.
    const Tensor part = share == 1 ? detach(losses) : detach(losses) * share;
    total = total.defined() ? total + part : part;
  }

  update();
  return total;
}

/// Runs the `packed_loss` of model/gpt.cpp, and collects any auxiliary losses that parts of the model add meanwhile,
/// as for balancing experts. Weights that learn stay in float32, and the matmuls take `dtype_`.
TrainingLosses Trainer::forward(const Batch& batch) const {
  const Autocast mixed_precision(dtype_);
  return model_.training_losses(batch);
}

void Trainer::backward(const Tensor& losses, double share, bool is_last) {
  // The processes' gradients will be averaged, not summed. So for equal micro-batches this is 1 / accumulate.
  const double factor = share * distributed::world_size();
  Tensor loss = losses;
  {
    const Fusion fusion(false);
    if (loss.dim() > 0) loss = sum(loss);  // the main loss and the auxiliary ones
    if (scaler_) loss = (*scaler_)(loss);  // Only in float16, where small gradients would underflow.
    if (factor != 1) loss = loss * factor;
  }
  // Gradients add up from one backward to the next. The last also averages them over the processes.
  if (is_last) return data_parallel_->backward(loss);
  flashgrad::backward(loss);
}

/// The optimizers are AdamW alone, or Muon for the blocks' matrices and AdamW for the rest; config/optimizers.cpp says
/// what gets weight decay. Each finds its learning rate, a warmup and then a decay, from its own count of steps,
/// which includes any that float16's overflow has skipped.
void Trainer::update() {
  const Tensor overflowed = scaler_ ? scaler_->unscale(model_.parameters()) : Tensor();  // It also adapts the scale.
  // AdamW alone clips by the same global norm inside its own kernel, which saves a pass over the gradients.
  if (settings_.clip > 0 && !optimizers_.clip_themselves) nn::clip_grad_norm(model_.parameters(), settings_.clip);
  for (auto& [name, optimizer] : optimizers_.by_name) scaler_ ? optimizer->step_unless(overflowed) : optimizer->step();
}

/// `captured_` wraps `train_on` and its graph. The main loss is returned, and the others go to `auxiliary_losses()`.
Tensor Trainer::step() {
  // A long text's batch is cut at random offsets on the device, so `captured_` calls `loader_->next()` itself.
  if (!has_items_) return unstack_losses(captured_());
  const Batch batch = loader_->next();  // Short texts, or "items", are packed into rows by the host.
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

/// `pace` has the clock and listens for Ctrl-C. `recorder` writes the log and the checkpoints, in the first process.
void train_loop(Plan& run, Trainer& trainer, const Evaluator& evaluator, Pace& pace, Recorder& recorder) {
  const Settings& settings = run.info.settings;
  Progress& progress = run.info.progress;

  while (progress.step < settings.steps && !pace.should_stop()) {
    // Reading a loss waits for the GPU, so a burst of steps is queued first. Only its last step can be one after which
    // to evaluate or save.
    std::vector<QueuedStep> burst(pace.begin_burst());
    for (QueuedStep& step : burst) {
      step.lr = trainer.lr();  // for the log
      step.loss = trainer.step();
      step.auxiliary_losses = trainer.auxiliary_losses();
    }
    std::vector<Metric> metrics = pace.end_burst(burst);  // each step's time, and its loss over all processes
    trainer.set_steps(settings.steps);                    // With --minutes, `pace` moves the end to fit the time.

    for (Metric& metric : metrics) {
      check_train_loss(metric, run.info);  // The checks throw Diverged.
      progress.step = metric.step;
      if (progress.step % settings.eval_every == 0 || progress.step == settings.steps) {
        metric.val_loss = validation_loss(*run.model, evaluator);
        check_val_loss(metric, run.info);
      }
      progress.val_loss = metric.val_loss;  // A checkpoint records that of its own weights, or none.
      recorder.log(metric);
      if (metric.val_loss && *metric.val_loss < recorder.saved_best_loss()) recorder.save(Which::best);
    }

    check_loss_scale(trainer.loss_scale(), run.info);
    if (progress.step == settings.steps || pace.should_stop() || pace.should_save()) recorder.save(Which::last);
  }
}

}  // namespace detail
}  // namespace flashgrad::gpt
