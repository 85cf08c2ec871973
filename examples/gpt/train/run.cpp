#include "../run.h"

#include <flashgrad/flashgrad.h>
#include <flashgrad/kernels/profiler.h>
#include <fmt/format.h>

#include <chrono>
#include <cmath>
#include <future>
#include <numbers>

#include "../config/hardware.h"
#include "../report/report.h"
#include "../store/run_folder.h"
#include "../store/sweep_record.h"
#include "../trainer.h"
#include "../util/strings.h"
#include "findings.h"
#include "inputs.h"
#include "pace.h"
#include "plan.h"
#include "recorder.h"

namespace flashgrad::gpt {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr double seconds_between_saves = 180;
/// A GPU takes this many steps before the host waits for their losses.
constexpr int64_t steps_in_gpu_burst = 10;
constexpr int64_t profiled_steps = 5;

double seconds_since(Clock::time_point then) { return std::chrono::duration<double>(Clock::now() - then).count(); }

/// The loop around Trainer. Whatever depends on a clock or a signal is summed over the processes, so that all
/// decide alike.
class Run {
 public:
  /// `folder` is null in every process but the first.
  Run(detail::Plan& plan, const RunOptions& options, detail::RunFolder* folder, RunObserver& observer,
      Clock::time_point began)
      : info_(plan.info),
        settings_(plan.info.settings),
        progress_(plan.info.progress),
        model_(*plan.model),
        options_(options),
        folder_(folder),
        observer_(observer),
        began_(began),
        elapsed_before_(progress_.elapsed_s),
        first_step_(progress_.step),
        dtype_(choose_dtype(settings_.dtype, model_.device())),
        corpus_(plan.corpus),
        validation_(corpus_.val, settings_.model.context, model_.device()),
        val_windows_(validation_.windows_for(settings_)),
        bytes_per_token_(validation_.bytes_per_token(info_.tokenizer, val_windows_)),
        trainer_(model_, settings_, corpus_.train),
        fit_(60 * settings_.minutes, static_cast<double>(val_windows_) / static_cast<double>(3 * settings_.batch)),
        losses_(zeros({steps_in_gpu_burst}, {dtype_ == float64 ? float64 : float32, model_.device()})) {}

  RunResult go() {
    options_.resume ? take_up() : begin();
    try {
      for (bool stop = false; !stop && !finished();) stop = advance();
    } catch (const OutOfMemory&) {
      // A run that has no room for its first steps leaves nothing behind, so that the next try needs no --overwrite.
      if (new_folder_ && saved_step_ == 0 && !best_) folder_->remove_run();
      throw;
    }
    distributed::barrier();  // An exit may end the whole job, so the last save comes first.
    return {finished() && !replacing_ ? RunResult::finished : RunResult::stopped, progress_, best_, place(),
            replacing_};
  }

 private:
  bool finished() const { return progress_.step >= settings_.steps; }
  double elapsed() const { return elapsed_before_ + seconds_since(began_); }
  double guessing_loss() const { return std::log(static_cast<double>(settings_.model.vocabulary)); }
  double loss_at_start() const { return std::max({progress_.first_loss, guessing_loss(), 1.0}); }
  fs::path place() const { return folder_ != nullptr ? folder_->path() : options_.folder; }
  fs::path path(Which which) const { return checkpoint_path(place(), which); }

  void announce() {
    const bool items = corpus_.train.are_items();
    observer_.started({settings_, model_.device(), dtype_, model_.attention_kernel(dtype_), distributed::world_size(),
                       detail::count_weights(model_), info_.tokenizer.unit(), corpus_.train.size(), corpus_.val.size(),
                       val_windows_, progress_.step, validation_.windows(), items ? corpus_.train.count() : 0,
                       items ? corpus_.val.count() : 0});
  }

  /// The checkpoint of step 0 lets even a run that is killed at once be resumed. A run that is being replaced stays
  /// until this one has something of its own to save.
  void begin() {
    announce();
    distributed::barrier();  // No process may still be reading a model that is about to be replaced.
    if (folder_ == nullptr) return;
    replacing_ = folder_->holds_run();
    new_folder_ = !replacing_;
    if (new_folder_) start_in_folder(checked_state(), Which::last);
  }

  void take_up() {
    StateDict state = read_optimizer_state(path(Which::last), model_.device());
    detail::explaining(path(Which::last).string() + " cannot be resumed: ",
                       [&] { trainer_.restore(std::move(state), progress_); });
    announce();
    distributed::barrier();  // No process may still be reading the files that change here.
    if (folder_ == nullptr) return;
    // Building the best checkpoint's model draws weights, which must not move this run's dropout.
    const Generator::State draws = default_generator().state();
    rewind_files();
    default_generator().set_state(draws);
  }

  void rewind_files() {
    folder_->write([&](const fs::path& folder) { detail::save_private_file(folder, info_, corpus_.items); });
    const auto alone = [&](const LanguageModel& model) {
      const auto [loss, tokens] = validation_.measure(model, {val_windows_, evaluation_batch(), dtype_});
      return loss / static_cast<double>(tokens);
    };
    detail::History history = detail::rewind_history(*folder_, info_, {model_.device(), validation_, alone}, observer_);
    metrics_ = std::move(history.metrics);
    best_ = history.best;
    if (const auto found = detail::find_overfitting(metrics_, info_)) overfit_told_ = found->since;
    if (!fs::exists(place() / "report.html")) return;
    model_.eval();
    refresh_report();
    model_.train();
  }

  /// Takes a burst of steps and does what falls due after them. Returns whether to stop.
  bool advance() {
    const Clock::time_point start = Clock::now();
    const double start_s = elapsed();
    std::vector<Metric> burst(burst_length());
    std::vector<double> shared = options_.profile ? take_and_profile(burst) : take_steps(burst);
    const auto count = static_cast<int64_t>(burst.size());
    const double step_s = seconds_since(start) / static_cast<double>(count);
    fit_.took_steps(count, seconds_since(start));

    shared.push_back(stop_requested() ? 1 : 0);
    shared.push_back(seconds_since(last_save_) >= seconds_between_saves ? 1 : 0);
    shared.push_back(distributed::rank() == 0 ? static_cast<double>(last_step(progress_.step + count)) : 0);
    if (distributed::world_size() > 1) shared = distributed::all_reduce(tensor(shared)).to_vector<double>();
    settings_.steps = static_cast<int64_t>(shared[count + 2]);
    trainer_.set_steps(settings_.steps);
    is_stopping_ = shared[count] > 0;

    for (int64_t i = 0; i < count; ++i) {
      Metric& metric = burst[i];
      metric.step = progress_.step + 1;
      metric.train_loss = shared[i];
      metric.step_ms = 1e3 * step_s;
      metric.tokens_per_s = static_cast<double>(settings_.batch * settings_.model.context) / step_s;
      metric.elapsed_s = start_s + static_cast<double>(i + 1) * step_s;
      complete(metric);
    }

    if (trainer_.loss_scale() < 1) diverge("the gradients overflow at every loss scale", progress_.step);
    const bool stop = shared[count] > 0 || progress_.step == options_.stop_after;
    const bool due = settings_.save_every > 0 ? progress_.step % settings_.save_every == 0 : shared[count + 1] > 0;
    if (stop || due || finished()) save(Which::last);
    return stop;
  }

  /// An observer may say so only once.
  bool stop_requested() { return is_stopping_ = is_stopping_ || observer_.stop_requested(); }

  /// A burst ends wherever something falls due. The first two steps go singly, since they take longer.
  int64_t burst_length() const {
    const int64_t step = progress_.step;
    int64_t length = model_.device() == cpu ? 1 : steps_in_gpu_burst;
    if (options_.profile && step == first_step_ + 1) {
      length = profiled_steps;
    } else if (step < first_step_ + 2) {
      length = 1;
    }
    length = std::min(length, settings_.steps - step);
    for (const int64_t every : {settings_.eval_every, settings_.save_every}) {
      if (every > 0) length = std::min(length, every - step % every);
    }
    return options_.stop_after > step ? std::min(length, options_.stop_after - step) : length;
  }

  /// Returns this process's share of each step's loss.
  std::vector<double> take_steps(std::vector<Metric>& burst) {
    const auto count = static_cast<int64_t>(burst.size());
    for (int64_t i = 0; i < count; ++i) {
      burst[i].lr = trainer_.lr();
      copy_(select(losses_, 0, i), trainer_.step());
    }
    return narrow(losses_, 0, 0, count).to_vector<double>();
  }

  /// The profile is of the burst after the first step, which alone compiles and tunes.
  std::vector<double> take_and_profile(std::vector<Metric>& burst) {
    if (progress_.step != std::min(first_step_ + 1, settings_.steps - 1)) return take_steps(burst);
    const Profiler profiler;
    std::vector<double> losses = take_steps(burst);
    observer_.profiled(profiler.table(std::ssize(burst)));
    return losses;
  }

  int64_t last_step(int64_t step) const {
    if (settings_.minutes == 0) return settings_.steps;
    return fit_.last_step(step, elapsed(), settings_.eval_every).value_or(std::max(settings_.steps, step + 1));
  }

  /// Counts a step, evaluates it if that is due, and records it.
  void complete(Metric& metric) {
    check_finite(std::isfinite(metric.train_loss), "the training loss", metric.step);
    if (progress_.first_loss == 0) progress_.first_loss = metric.train_loss;
    if (metric.train_loss > 10 * loss_at_start()) diverge_to("the training loss", metric.train_loss, metric.step);
    progress_.step = metric.step;
    progress_.val_loss.reset();
    const bool evaluated = metric.step % settings_.eval_every == 0 || finished();
    const Clock::time_point start = Clock::now();
    const double sampled_before_s = sampled_s_;
    if (evaluated) evaluate_into(metric);
    metric.seconds_left = seconds_left();
    if (folder_ != nullptr) {
      metrics_.push_back(metric);
      if (!replacing_) folder_->append(metric);
    }
    observer_.stepped(metric, settings_.steps);
    if (!evaluated) return;
    if (folder_ != nullptr && !replacing_) refresh_report();
    keep_if_best();
    model_.train();
    fit_.took_evaluation(seconds_since(start), sampled_s_ - sampled_before_s);
  }

  void evaluate_into(Metric& metric) {
    model_.eval();
    const double loss = validation_loss();
    // A model that has learned its text by heart validates badly too, but its training loss is low.
    const bool ends_worse = finished() && std::min(loss, metric.train_loss) > 1.5 * loss_at_start();
    if (ends_worse || loss > 20 * loss_at_start()) diverge_to("the validation loss", loss, metric.step);
    progress_.val_loss = metric.val_loss = loss;
    metric.val_bits_per_byte = loss / std::numbers::ln2 / bytes_per_token_;
    metric.val_windows = val_windows_;
    metric.elapsed_s = elapsed();
    if (folder_ != nullptr) sample(metric);
  }

  std::optional<double> seconds_left() const {
    if (settings_.minutes > 0) return std::max(60 * settings_.minutes - elapsed(), 0.0);
    const int64_t every = settings_.eval_every;
    const int64_t evaluations = (settings_.steps + every - 1) / every - progress_.step / every;
    return fit_.seconds_left(settings_.steps - progress_.step, evaluations, seconds_since(began_));
  }

  int64_t evaluation_batch() const {
    return std::max<int64_t>(settings_.batch / (settings_.accumulate * distributed::world_size()), 1);
  }

  double validation_loss() const {
    const auto [sum, tokens] = validation_.measure(
        model_, {val_windows_, evaluation_batch(), dtype_, distributed::rank(), distributed::world_size()});
    const double loss = distributed::all_reduce(sum) / distributed::all_reduce(static_cast<double>(tokens));
    check_finite(std::isfinite(loss), "the validation loss", progress_.step);
    return loss;
  }

  // Neither a sample nor the report is worth losing the run for.
  void sample(Metric& metric) {
    const Clock::time_point start = Clock::now();
    const double allowed_s = detail::sample_allowance_s(seconds_since(began_)) - sampled_s_;
    try {
      detail::sample_into(metric, model_, info_, corpus_,
                          [&] { return seconds_since(start) > allowed_s || stop_requested(); });
    } catch (const Error& error) {
      observer_.notice(std::string("no sample was written: ") + error.what());
    }
    sampled_s_ += seconds_since(start);
  }

  void refresh_report() try {
    folder_->write([&](const fs::path& folder) { write_report(folder, model_, info_, metrics_); });
  } catch (const Error& error) {
    observer_.notice(std::string("the report was not refreshed: ") + error.what());
  }

  void keep_if_best() {
    if (!best_ || progress_.val_loss < best_->val_loss) {
      save(Which::best);
      best_ = progress_;
    }
    tell_of_overfitting();
  }

  void tell_of_overfitting() {
    const std::optional<detail::Overfitting> found = detail::find_overfitting(metrics_, info_);
    if (found && found->since != overfit_told_) {
      overfit_told_ = found->since;
      observer_.notice("the model overfits: " + found->message);
    } else if (!found && overfit_told_ != 0 && best_ && best_->step == progress_.step) {
      overfit_told_ = 0;
      observer_.notice("the validation loss has reached a new low, so the warning on overfitting is withdrawn");
    }
  }

  /// The optimizers' state, with the progress brought up to date. Throws if it is not worth saving.
  StateDict checked_state() {
    StateDict state = trainer_.optimizer_state();
    check_finite(all_finite(model_.weights()) && all_finite(state), "a weight or a moment", progress_.step);
    trainer_.store_draws(progress_);
    progress_.elapsed_s = elapsed();
    return state;
  }

  void start_in_folder(const StateDict& state, Which which) {
    const auto write = [&](const fs::path& folder) {
      detail::save_private_file(folder, info_, corpus_.items);
      save_checkpoint(checkpoint_path(folder, Which::last), info_, model_, state);
      if (which == Which::best) save_checkpoint(checkpoint_path(folder, which), info_, model_, state);
    };
    folder_->start_run(write, metrics_);
    replacing_ = false;
    if (which == Which::best) refresh_report();
  }

  void save(Which which) {
    const StateDict state = checked_state();
    if (replacing_) {
      // Whoever interrupts a run so early may have just seen that it would replace the wrong one.
      if (is_stopping_) return;
      start_in_folder(state, which);
    } else if (folder_ != nullptr) {
      // After a power cut, the metrics then reach as far as the checkpoint.
      folder_->flush_metrics(metrics_);
      folder_->write([&](const fs::path& folder) {
        if (!exists(folder / detail::private_file_name)) detail::save_private_file(folder, info_, corpus_.items);
        save_checkpoint(checkpoint_path(folder, which), info_, model_, state);
      });
    }
    saved_ = which;
    saved_step_ = progress_.step;
    if (which == Which::last) last_save_ = Clock::now();
  }

  /// A sum is finite only if each of its terms is.
  bool all_finite(const StateDict& tensors) const {
    const NoGrad no_grad;
    Tensor total = zeros({}, {float64, model_.device()});
    for (const auto& [name, tensor] : tensors) {
      if (is_floating(tensor.dtype())) total = total + to(sum(tensor), model_.device());
    }
    return std::isfinite(total.item());
  }

  void check_finite(bool finite, const char* what, int64_t step) const {
    if (finite) return;
    diverge(fmt::format("{} is NaN or infinite{}", what, dtype_ == float16 ? ", whatever the loss scale" : ""), step);
  }

  [[noreturn]] void diverge_to(const char* what, double loss, int64_t step) const {
    diverge(fmt::format("{} is {:.4g}, where guessing gives {:.2f}", what, loss, guessing_loss()), step);
  }

  [[noreturn]] void diverge(const std::string& how, int64_t step) const {
    const std::string kept =
        replacing_ ? fmt::format("{} still holds its earlier run; try", place().string())
                   : fmt::format("{} still holds step {}; resume it with", path(saved_).string(), saved_step_);
    throw Diverged(fmt::format("training diverged at step {}: {}. {} {}a lower --lr (now {})", step, how, kept,
                               dtype_ == float16 ? "--dtype float32, since float16 ends at 65,504, or " : "",
                               settings_.lr));
  }

  CheckpointInfo& info_;
  Settings& settings_;
  Progress& progress_;
  LanguageModel& model_;
  const RunOptions& options_;
  detail::RunFolder* folder_;
  RunObserver& observer_;

  Clock::time_point began_;
  Clock::time_point last_save_ = Clock::now();
  double elapsed_before_;
  int64_t first_step_;
  Which saved_ = Which::last;  ///< the newest checkpoint, which a resumed run goes on from
  int64_t saved_step_ = first_step_;
  double sampled_s_ = 0;
  DType dtype_;
  const detail::Corpus& corpus_;
  detail::Validation validation_;
  int64_t val_windows_;
  double bytes_per_token_;
  Trainer trainer_;
  detail::TimeFit fit_;
  Tensor losses_;
  std::vector<Metric> metrics_;
  std::optional<Progress> best_;
  int64_t overfit_told_ = 0;
  bool new_folder_ = false;
  bool replacing_ = false;  ///< while the folder still holds the earlier run
  bool is_stopping_ = false;
};

/// A GPU's first product loads many kernels, and so does its first gradient of one. That can happen while the text is
/// read. If it fails, so will the run's own products, and they say why.
std::future<void> load_products_meanwhile(Device device, const std::string& dtype) {
  if (device == cpu) return {};
  return std::async(std::launch::async, [device, dtype] {
    const Autocast autocast(choose_dtype(dtype, device));
    const Tensor weight = zeros({64, 64}, {.device = device, .requires_grad = true});
    backward(sum(linear(weight, weight)));
  });
}

void check_options(const RunOptions& options) {
  if (options.folder.empty()) throw Error("--out is needed: the folder for the run's checkpoints");
  if (options.stop_after < 0) throw Error(fmt::format("--stop-after must be at least 0, not {}", options.stop_after));
  if (std::error_code ignored; exists(options.folder / detail::sweep_record_name, ignored))
    throw Error(options.folder.string() + " holds a sweep; give the run a folder of its own");
  if (!options.resume) return;
  if (options.overwrite || !options.init_from.empty()) throw Error("--resume excludes --overwrite and --init-from");
  if (fs::is_regular_file(options.folder)) {
    throw Error("--resume takes a run's folder, but " + options.folder.string() + " is a file");
  }
  if (!detail::any_checkpoint(options.folder)) {
    throw Error(options.folder.string() + " holds no run to resume: there is no " +
                checkpoint_path(options.folder, Which::last).string());
  }
}

}  // namespace

RunResult train(const RunOptions& options, RunObserver& observer) {
  detail::Inputs inputs;
  return detail::train_on(inputs, options, observer);
}

RunResult detail::train_on(Inputs& inputs, const RunOptions& options, RunObserver& observer) {
  check_options(options);
  std::unique_ptr<RunFolder> folder;
  if (distributed::rank() == 0) folder = std::make_unique<RunFolder>(options.folder);

  CheckpointInfo info;
  if (options.resume) {
    if (folder) folder->prepare_resumption([&](const std::string& news) { observer.notice(news); });
    distributed::barrier();
    info = read_checkpoint_info(checkpoint_path(options.folder, Which::last));
    check_can_build(checkpoint_path(options.folder, Which::last));
    info = with_resumed_settings(options, info, observer);
    check_ranks_agree("checkpoint", fmt::format("{} {}", info.progress.step, info.progress.elapsed_s));
    check_ranks_agree(info.settings);
    if (info.progress.step >= info.settings.steps) return {RunResult::was_finished, info.progress, {}, options.folder};
    if (options.stop_after > 0 && options.stop_after <= info.progress.step) {
      throw Error(fmt::format("--stop-after {} must be more than the {} steps that the run has taken",
                              options.stop_after, info.progress.step));
    }
  } else {
    apply_overrides(options.overrides, info.settings);
    if (folder && folder->holds_run() && !options.overwrite) {
      const std::string name = options.folder.string();
      if (!any_checkpoint(options.folder)) {
        throw Error(name + " holds files of a run that cannot be resumed. Choose another --out, or give --overwrite");
      }
      throw Error(fmt::format("{} already holds a run. Continue it with --resume {}, or replace it with --overwrite",
                              name, shell_word(name)));
    }
  }

  const Device device = prepare_hardware(info.settings);
  const Clock::time_point began = Clock::now();
  const std::future<void> loading = load_products_meanwhile(device, info.settings.dtype);
  Plan plan = options.resume ? plan_resumed_run(options, info, inputs, device, observer)
                             : plan_new_run(options, inputs, device, observer);
  try {
    return Run(plan, options, folder.get(), observer, began).go();
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(std::string(error.what()) + "\n" + memory_advice(plan.info.settings));
  }
}

}  // namespace flashgrad::gpt
