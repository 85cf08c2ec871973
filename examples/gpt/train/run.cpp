// One run, from its options to its result: the folder, the plan, and then the loop.
#include <flashgrad/flashgrad.h>

#include <future>

#include "../config/presets.h"
#include "../store/sweep_record.h"
#include "../util/strings.h"
#include "recorder.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

/// A GPU's first matmul and its first backward load many kernels, so do that while the text is being read. An error is
/// ignored here, since the run's own matmuls will report it.
std::future<void> load_matmuls_meanwhile(Device device, const std::string& dtype) {
  if (device == cpu) return {};
  return std::async(std::launch::async, [device, dtype] {
    const Autocast autocast(choose_dtype(dtype, device));
    const Tensor weight = zeros({64, 64}, {.device = device, .requires_grad = true});
    backward(sum(linear(weight, weight)));
  });
}

void check_options(const RunOptions& options) {
  if (options.folder.empty()) throw Error("--out is needed: the folder for the run's checkpoints");
  if (options.stop_after < 0) fail("--stop-after must be at least 0, not {}", options.stop_after);
  if (std::error_code ignored; exists(options.folder / sweep_record_name, ignored))
    throw Error(options.folder.string() + " holds a sweep; give the run a folder of its own");
  if (!options.resume) return;
  if (options.overwrite || !options.init_from.empty()) throw Error("--resume excludes --overwrite and --init-from");
  if (fs::is_regular_file(options.folder))
    throw Error("--resume takes a run's folder, but " + options.folder.string() + " is a file");
  if (!any_checkpoint(options.folder)) {
    throw Error(options.folder.string() + " holds no run to resume: there is no " +
                checkpoint_path(options.folder, Which::last).string());
  }
}

void check_folder_is_free(const RunOptions& options, RunFolder& folder) {
  if (!folder.holds_run() || options.overwrite) return;
  const std::string name = options.folder.string();
  if (!any_checkpoint(options.folder))
    throw Error(name + " holds files of a run that cannot be resumed. Choose another --out, or give --overwrite");
  fail("{} already holds a run. Continue it with --resume {}, or replace it with --overwrite", name, shell_word(name));
}

CheckpointInfo read_run_to_resume(const RunOptions& options, RunFolder* folder, RunObserver& observer) {
  if (folder != nullptr) folder->prepare_resumption([&](const std::string& news) { observer.notice(news); });
  distributed::barrier();
  const fs::path last = checkpoint_path(options.folder, Which::last);
  CheckpointInfo info = read_checkpoint_info(last);
  check_can_build(last);
  explaining(last.string() + " needs the program that trained it: ", [&] { optimizer_kind(info.settings.optimizer); });
  info = with_resumed_settings(options, info, observer);
  check_ranks_agree("checkpoint", fmt::format("{} {}", info.progress.step, info.progress.elapsed_s));
  check_ranks_agree(info.settings);
  return info;
}

RunResult carry_out(Plan& plan, const RunOptions& options, RunFolder* folder, const Observers& observers,
                    Clock::time_point began) {
  const Settings& settings = plan.info.settings;
  const Device device = plan.model->device();
  const Evaluator evaluator(
      plan.corpus.val,
      {.max_windows = most_validation_sequences(settings),
       .batch = std::max<int64_t>(settings.batch / (settings.accumulate * distributed::world_size()), 1),
       .autocast = choose_dtype(settings.dtype, device),
       .context = settings.model.context});
  Trainer trainer(*plan.model, settings, plan.corpus.train);
  Pace pace(plan.info, options, observers.progress, device, began, evaluator.sequences());
  Recorder recorder(plan, trainer, evaluator, pace, folder, observers);
  recorder.preview_after(options.preview_after_s);
  const auto place = [&] { return folder != nullptr ? folder->path() : options.folder; };

  try {
    options.resume ? recorder.resume(checkpoint_path(place(), Which::last)) : recorder.begin();
    train_loop(plan, trainer, evaluator, pace, recorder);
  } catch (const OutOfMemory&) {
    recorder.remove_if_unstarted();  // so that the next try needs no --overwrite
    throw;
  } catch (const Diverged& error) {
    const bool in_float16 = settings.dtype == name(float16);
    throw Diverged(fmt::format("{}. {} {}a lower --lr (now {})", error.what(), recorder.describe_what_is_kept(place()),
                               in_float16 ? "--dtype float32, since float16 overflows above 65,504, or " : "",
                               settings.lr));
  }
  distributed::barrier();  // One rank's exit may end all the others, so wait for the last save.
  const bool has_finished = plan.info.progress.step >= settings.steps && !recorder.is_replacing();
  return {has_finished ? RunResult::finished : RunResult::stopped, plan.info.progress, recorder.best(), place(),
          recorder.is_replacing()};
}

}  // namespace

RunResult train_on(Inputs& inputs, const RunOptions& options, const Observers& observers) {
  check_options(options);
  std::unique_ptr<RunFolder> folder;
  if (distributed::rank() == 0) folder = std::make_unique<RunFolder>(options.folder);

  CheckpointInfo info;
  if (options.resume) {
    info = read_run_to_resume(options, folder.get(), observers.progress);
    if (info.progress.step >= info.settings.steps) return {RunResult::was_finished, info.progress, {}, options.folder};
    if (options.stop_after > 0 && options.stop_after <= info.progress.step)
      fail("--stop-after {} must be more than the {} steps that the run has taken", options.stop_after,
           info.progress.step);
  } else {
    apply_overrides(options.overrides, info.settings);
    if (folder) check_folder_is_free(options, *folder);
  }

  const Device device = prepare_hardware(info.settings);
  const Clock::time_point began = Clock::now();
  const std::future<void> loading = load_matmuls_meanwhile(device, info.settings.dtype);
  Plan plan = options.resume ? plan_resumed_run(options, info, inputs, device, observers.progress)
                             : plan_new_run(options, info.settings, inputs, device, observers.progress);
  try {
    return carry_out(plan, options, folder.get(), observers, began);
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(std::string(error.what()) + "\n" + memory_advice(plan.info.settings));
  }
}

}  // namespace flashgrad::gpt::detail
