#include "recorder.h"

#include <flashgrad/flashgrad.h>

#include <numbers>

#include "../config/presets.h"
#include "../model/code_checks.h"
#include "findings.h"

namespace flashgrad::gpt::detail {

namespace fs = std::filesystem;

/// Half of the least time that a run's samples get, so that some is left for the first evaluation's.
constexpr double longest_preview_s = 0.5;

Recorder::Recorder(Plan& run, Trainer& trainer, const Evaluator& evaluator, Pace& pace, RunFolder* folder,
                   const Observers& observers)
    : run_(run),
      trainer_(trainer),
      evaluator_(evaluator),
      pace_(pace),
      folder_(folder),
      observers_(observers),
      bytes_per_token_(evaluator.bytes_per_token(run.info.tokenizer)),
      newest_step_(run.info.progress.step) {}

void Recorder::announce() const {
  const auto& [settings, tokenizer, progress] = run_.info;
  const LanguageModel& model = *run_.model;
  const DType dtype = choose_dtype(settings.dtype, model.device());
  const Corpus& corpus = run_.corpus;
  const bool has_items = corpus.train.are_items();
  observers_.progress.started({.settings = settings,
                               .device = model.device(),
                               .dtype = dtype,
                               .attention_kernel = model.attention_kernel(dtype),
                               .processes = distributed::world_size(),
                               .parameters = count_weights(model),
                               .unit = tokenizer.unit(),
                               .train_tokens = corpus.train.size(),
                               .val_tokens = corpus.val.size(),
                               .val_windows = evaluator_.sequences(),
                               .steps_taken = progress.step,
                               .all_val_windows = evaluator_.all_sequences(),
                               .train_items = has_items ? corpus.train.parts() : 0,
                               .val_items = has_items ? corpus.val.parts() : 0});
  distributed::barrier();  // No rank may still be reading the files that are about to change.
}

// The checkpoint of step 0 lets even a run that is killed at once be resumed. A run that is being replaced stays until
// this one has something of its own to save.
void Recorder::begin() {
  announce();
  if (folder_ == nullptr) return;
  is_replacing_ = folder_->holds_run();
  has_new_folder_ = !is_replacing_;
  if (has_new_folder_) start_in_folder(checked_state(), Which::last);
}

void Recorder::resume(const fs::path& last_checkpoint) {
  StateDict state = read_optimizer_state(last_checkpoint, run_.model->device());
  explaining(last_checkpoint.string() + " cannot be resumed: ",
             [&] { trainer_.restore(std::move(state), run_.info.progress); });
  announce();
  if (folder_ == nullptr) return;

  // Building the best checkpoint's model may draw weights, which must not move this run's dropout.
  const AtScopeEnd aside = fork_rng();
  folder_->write([&](const fs::path& folder) { save_private_file(folder, run_.info, run_.corpus.items); });
  rewind_metrics();
  rewind_best();
  folder_->flush_metrics(metrics_);
  if (const auto found = find_overfitting(metrics_, run_.info)) overfitting_since_ = found->since;
  if (exists(folder_->path() / "report.html")) tell_of_evaluation();
}

/// Drops the metrics that came after the last checkpoint, and tells of any that are missing.
void Recorder::rewind_metrics() {
  const fs::path file = folder_->path() / "metrics.jsonl";
  const int64_t step = run_.info.progress.step;
  std::vector<int64_t> damaged;
  for (const Metric& metric : exists(file) ? salvage_metrics(folder_->path(), damaged) : std::vector<Metric>{}) {
    if (metric.step <= step && metric.step > (metrics_.empty() ? 0 : metrics_.back().step)) metrics_.push_back(metric);
  }
  if (!damaged.empty()) {
    observers_.progress.notice(
        fmt::format("{}: dropped {} damaged line(s), from line {}", file.string(), damaged.size(), damaged[0]));
  }
  if (std::ssize(metrics_) < step) {
    int64_t first = 1;
    while (first <= std::ssize(metrics_) && metrics_[first - 1].step == first) ++first;
    observers_.progress.notice(
        fmt::format("{} lacks {} of the {} steps taken, from step {}; the curves will lack them too", file.string(),
                    step - std::ssize(metrics_), step, first));
  }

  // The metrics beside format 1 do not say what they were measured on.
  const Settings stored = read_checkpoint_info(checkpoint_path(folder_->path(), Which::last)).settings;
  for (Metric& metric : metrics_) {
    if (metric.val_loss && metric.val_windows == 0)
      metric.val_windows = std::min(evaluator_.all_sequences(), most_validation_sequences(stored));
  }
}

/// Finds the best checkpoint, and measures it again if the validation sequences have changed.
void Recorder::rewind_best() {
  const fs::path file = checkpoint_path(folder_->path(), Which::best);
  if (!exists(file)) return;
  CheckpointInfo best = read_checkpoint_info(file);
  if (best.progress.run_id != run_.info.progress.run_id)
    return observers_.progress.notice(file.string() + " is another run's; the next evaluation will replace it");

  const Settings& settings = run_.info.settings;
  const bool has_other_sequences =
      std::min(evaluator_.all_sequences(), most_validation_sequences(best.settings)) != evaluator_.sequences();
  // One of an earlier format is written again too, since it holds what now belongs in the private file.
  if (has_other_sequences || holds_private_data(file)) {
    const Device device = run_.model->device();
    const auto model = read_any_model(file, best.settings.model, device, keeps_bfloat16(settings, device));
    model->eval();
    if (has_other_sequences) {
      const auto [sum, tokens] = evaluator_.measure(*model);
      best.progress.val_loss = sum / static_cast<double>(tokens);
      best.settings.eval_windows = settings.eval_windows;
      observers_.progress.notice(
          fmt::format("on the new validation sequences, the best checkpoint's loss is {:.4f}; no earlier loss counts",
                      *best.progress.val_loss));
    }
    folder_->write([&](const fs::path& folder) {
      save_checkpoint(checkpoint_path(folder, Which::best), best, *model, read_optimizer_state(file));
    });
  }
  best_ = best.progress;
  for (Metric& metric : metrics_) {
    if (metric.step != best.progress.step || !best.progress.val_loss) continue;
    metric.val_loss = best.progress.val_loss;
    metric.val_bits_per_byte = *metric.val_loss / std::numbers::ln2 / bytes_per_token_;
    metric.val_windows = evaluator_.sequences();
  }
}

/// `draw` gets a function that says when the time allowed for samples is used up.
void Recorder::draw_sample(const std::function<void(const std::function<bool()>&)>& draw) {
  preview_after_s_.reset();
  run_.model->eval();
  pace_.time_sample([&](const std::function<bool()>& is_late) {
    try {
      draw(is_late);
    } catch (const Error& error) {  // A sample is not worth losing the run for.
      observers_.progress.notice(std::string("no sample was written: ") + error.what());
    }
  });
  run_.model->train();
}

Metric Recorder::with_preview(Metric metric) {
  // The clock chooses this step, so a model that draws random numbers in eval mode must not move the run's generator.
  const AtScopeEnd aside = fork_rng();
  const double end_s = pace_.elapsed_s() + longest_preview_s;
  draw_sample([&](const auto& is_late) {
    preview_into(metric, *run_.model, run_.info, run_.corpus, [&] { return is_late() || pace_.elapsed_s() > end_s; });
  });
  return metric;
}

void Recorder::log(Metric& metric) {
  if (metric.val_loss) {
    metric.val_bits_per_byte = *metric.val_loss / std::numbers::ln2 / bytes_per_token_;
    metric.val_windows = evaluator_.sequences();
    metric.elapsed_s = pace_.elapsed_s();
  }
  if (metric.val_loss && folder_ != nullptr)
    draw_sample([&](const auto& is_late) { sample_into(metric, *run_.model, run_.info, run_.corpus, is_late); });
  metric.seconds_left = pace_.seconds_left();
  if (folder_ != nullptr) metrics_.push_back(metric);
  if (folder_ != nullptr && !is_replacing_) folder_->append(metric);
  const bool is_preview_due = folder_ != nullptr && preview_after_s_ && pace_.elapsed_s() >= *preview_after_s_;
  observers_.progress.stepped(is_preview_due ? with_preview(metric) : metric, run_.info.settings.steps);
  if (!metric.val_loss || folder_ == nullptr) return;
  if (!is_replacing_) tell_of_evaluation();
  tell_of_overfitting();
}

void Recorder::tell_of_evaluation() {
  run_.model->eval();
  try {
    folder_->write([&](const fs::path& folder) { observers_.evaluated(folder, *run_.model, run_.info, metrics_); });
  } catch (const Error& error) {  // The report is not worth losing the run for.
    observers_.progress.notice(std::string("the report was not refreshed: ") + error.what());
  }
  run_.model->train();
}

void Recorder::tell_of_overfitting() {
  const std::optional<Overfitting> found = find_overfitting(metrics_, run_.info);
  if (found && found->since != overfitting_since_) {
    overfitting_since_ = found->since;
    observers_.progress.notice("the model overfits: " + found->message);
  } else if (!found && overfitting_since_ != 0 && run_.info.progress.val_loss < saved_best_loss()) {
    overfitting_since_ = 0;
    observers_.progress.notice("the validation loss has reached a new low, so the warning on overfitting is withdrawn");
  }
}

/// The optimizers' state, with the progress brought up to date.
StateDict Recorder::checked_state() {
  StateDict state = trainer_.optimizer_state();
  check_finite(run_.model->weights(), run_.info);
  check_finite(state, run_.info);
  trainer_.store_draws(run_.info.progress);
  run_.info.progress.elapsed_s = pace_.elapsed_s();
  return state;
}

void Recorder::start_in_folder(const StateDict& state, Which which) {
  const auto write = [&](const fs::path& folder) {
    save_private_file(folder, run_.info, run_.corpus.items);
    save_checkpoint(checkpoint_path(folder, Which::last), run_.info, *run_.model, state);
    if (which == Which::best) save_checkpoint(checkpoint_path(folder, which), run_.info, *run_.model, state);
  };
  folder_->start_run(write, metrics_);
  is_replacing_ = false;
  if (which == Which::best) tell_of_evaluation();
}

void Recorder::save(Which which) {
  const StateDict state = checked_state();
  if (which == Which::best) best_ = run_.info.progress;
  if (is_replacing_) {
    // Whoever interrupts a run so early may have just seen that it would replace the wrong one.
    if (pace_.was_interrupted()) return;
    start_in_folder(state, which);
  } else if (folder_ != nullptr) {
    // After a power cut, the metrics then reach as far as the checkpoint.
    folder_->flush_metrics(metrics_);
    folder_->write([&](const fs::path& folder) {
      if (!exists(folder / private_file_name)) save_private_file(folder, run_.info, run_.corpus.items);
      save_checkpoint(checkpoint_path(folder, which), run_.info, *run_.model, state);
    });
  }
  newest_ = which;
  newest_step_ = run_.info.progress.step;
}

std::string Recorder::describe_what_is_kept(const fs::path& folder) const {
  if (is_replacing_) return folder.string() + " still holds its earlier run; try";
  return fmt::format("{} still holds step {}; resume it with", checkpoint_path(folder, newest_).string(), newest_step_);
}

void Recorder::remove_if_unstarted() {
  if (has_new_folder_ && newest_step_ == 0) folder_->remove_run();
}

}  // namespace flashgrad::gpt::detail
