#include "sweep.h"

#include <flashgrad/nn/distributed.h>
#include <fmt/format.h>

#include "../store/errors.h"
#include "../store/run_folder.h"
#include "../store/sweep_record.h"
#include "../trainer.h"
#include "grid.h"
#include "plan.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;
using Grid = std::vector<std::vector<GridRun>>;

constexpr int64_t default_seeds = 3;

/// Puts back what a run sets for the whole process, so that the next starts as it would alone.
class ProcessSettings {
 public:
  ProcessSettings() = default;
  ~ProcessSettings() {
    set_num_threads(threads_);
    set_deterministic(deterministic_);
  }
  ProcessSettings(const ProcessSettings&) = delete;
  ProcessSettings& operator=(const ProcessSettings&) = delete;

 private:
  int threads_ = num_threads();
  bool deterministic_ = deterministic();
};

/// What the options ask for, on top of `record`.
SweepRecord requested(const SweepOptions& options, SweepRecord record) {
  const RunOptions& run = options.run;
  if (!run.data.empty()) record.data = absolute_paths(run.data);
  if (!run.val_data.empty()) record.val_data = absolute_paths(run.val_data);
  if (!run.init_from.empty()) record.init_from = fs::absolute(run.init_from).string();
  for (const auto& [name, value] : run.overrides) record.flags[name] = value;
  if (!options.vary.empty()) record.vary = options.vary;
  record.seeds = options.seeds.value_or(record.seeds);
  return record;
}

Overrides shared_flags(const SweepRecord& record) {
  Overrides flags = record.flags;
  const auto add = [&](const char* name, const std::vector<std::string>& paths) {
    for (const fs::path path : paths) {
      if (!path.empty())
        flags[name] += (flags[name].empty() ? "" : " ") + (path / "").lexically_normal().parent_path().string();
    }
  };
  add("data", record.data);
  add("val-data", record.val_data);
  add("init-from", {record.init_from});
  return flags;
}

/// Runs that were trained with other flags would pass for these.
void check_same_sweep(const fs::path& folder, const SweepRecord& stored, const SweepRecord& wanted) {
  const Overrides before = shared_flags(stored);
  const Overrides now = shared_flags(wanted);
  for (const Overrides* flags : {&before, &now}) {
    for (const auto& flag : *flags) {
      const auto in = [&](const Overrides& side) {
        return side.contains(flag.first) ? fmt::format("--{} {}", flag.first, side.at(flag.first))
                                         : "no --" + flag.first;
      };
      if (in(before) == in(now)) continue;
      throw Error(
          fmt::format("{} holds a sweep with {}, and this one has {}. Only --vary and --seeds may change; choose "
                      "another --out, or give --overwrite",
                      folder.string(), in(before), in(now)));
    }
  }
}

class Sweep {
 public:
  Sweep(const SweepOptions& options, RunObserver& observer) : shared_(options.run), observer_(observer) {
    const fs::path& folder = shared_.folder;
    if (folder.empty()) throw Error("--out is needed: the folder for the sweep's runs");
    if (shared_.resume && shared_.overwrite) throw Error("--resume excludes --overwrite");
    if (distributed::rank() == 0) lock_.emplace(folder);
    if (lock_ && lock_->holds_run())
      throw Error(folder.string() + " holds a single run; give the sweep a folder of its own");

    stored_ = read_sweep_record(folder);
    if (shared_.resume && !stored_)
      throw Error(folder.string() + " holds no sweep to resume: there is no " + sweep_record_name);
    record_ = requested(options, shared_.resume ? *stored_ : SweepRecord{.seeds = default_seeds});
    if (stored_ && !shared_.overwrite) {
      check_same_sweep(folder, *stored_, record_);
      record_.diverged = stored_->diverged;
    }
    std::optional<ModelConfig> source;
    if (!record_.init_from.empty()) source = load_any_model(record_.init_from).model->config();
    grid_ = make_grid(record_.flags, record_.vary, record_.seeds, source);
  }

  SweepResult go(const RunAnnouncer& announce) {
    for (const std::vector<GridRun>& runs : grid_) rehearse(runs.front());
    claim_folders();

    // Seed by seed, so that a sweep that is cut short can already be compared, and the machine's load weighs on all.
    SweepResult result;
    size_t number = 0;
    for (int64_t seed = 0; seed < record_.seeds && !result.stopped; ++seed) {
      for (size_t i = 0; i < grid_.size() && !result.stopped; ++i) {
        announce(shared_.folder / grid_[i][seed].name, ++number, grid_.size() * record_.seeds);
        result.stopped = !carry_out(grid_[i][seed]);
      }
    }
    for (const std::vector<GridRun>& runs : grid_) {
      for (const GridRun& run : runs) {
        result.folders.push_back(shared_.folder / run.name);
        if (record_.diverged.contains(run.name)) result.diverged.push_back(result.folders.back());
      }
    }
    return result;
  }

 private:
  bool has_started(const std::string& name) const {
    return exists(checkpoint_path(shared_.folder / name, Which::last));
  }

  RunOptions new_run(const GridRun& run, const fs::path& folder) const {
    return {.folder = folder,
            .data = record_.data,
            .val_data = record_.val_data,
            .overrides = run.overrides,
            .init_from = record_.init_from,
            .stop_after = shared_.stop_after,
            .profile = shared_.profile,
            .prefer_blocks = shared_.prefer_blocks};
  }

  /// Takes a run as far as its first step, so that a mistake in the last combination does not wait for all the others.
  void rehearse(const GridRun& run) {
    const ProcessSettings restored;
    Settings settings;
    apply_overrides(run.overrides, settings);
    RunObserver silent;
    const size_t varied = run.name.rfind(",seed=");
    explaining(varied == std::string::npos ? "" : "with " + run.name.substr(0, varied) + ": ", [&] {
      const Plan plan = plan_new_run(new_run(run, shared_.folder), prepare_hardware(settings), silent);
      Trainer trainer(*plan.model, plan.info.settings, plan.corpus.train);
      if (!shared_.overwrite) return;
      // The old runs go only once the new ones are known to step and to save.
      trainer.step();
      const auto write = [&](const fs::path& file) {
        save_checkpoint(file, plan.info, *plan.model, trainer.optimizer_state());
      };
      if (lock_) lock_->rehearse(write);
    });
  }

  void claim_folders() {
    std::vector<std::string> earlier = stored_ ? stored_->runs : std::vector<std::string>{};
    record_.runs.clear();
    for (const std::vector<GridRun>& runs : grid_) {
      for (const GridRun& run : runs) {
        record_.runs.push_back(run.name);
        if (std::erase(earlier, run.name) > 0 || shared_.overwrite || !has_started(run.name)) continue;
        throw Error((shared_.folder / run.name).string() +
                    " holds a run that is not this sweep's. Move it, or give --overwrite");
      }
    }
    const size_t in_grid = record_.runs.size();
    record_.runs.insert(record_.runs.end(), earlier.begin(), earlier.end());

    distributed::barrier();  // No process may still be reading what is about to change.
    if (lock_ && shared_.overwrite) {
      for (const std::string& name : record_.runs) remove_run(shared_.folder / name);
      record_.runs.resize(in_grid);
    }
    if (lock_) write_sweep_record(shared_.folder, record_);
    distributed::barrier();
  }

  static void remove_run(const fs::path& folder) {
    if (!is_directory(folder)) return;
    RunFolder(folder).remove_run();
    std::error_code holds_other_files;
    fs::remove(folder, holds_other_files);
  }

  /// Returns whether to go on.
  bool carry_out(const GridRun& run) {
    const fs::path folder = shared_.folder / run.name;
    if (record_.diverged.contains(run.name)) {
      observer_.notice("this run has diverged, and is not tried again");
      return true;
    }
    const ProcessSettings restored;
    const RunOptions resumption{
        .folder = folder, .resume = true, .stop_after = shared_.stop_after, .profile = shared_.profile};
    try {
      const RunResult result = train(has_started(run.name) ? resumption : new_run(run, folder), observer_);
      if (result.outcome == RunResult::was_finished) observer_.notice("this run has already finished");
      return result.outcome != RunResult::stopped;
    } catch (const Diverged& error) {
      observer_.notice(error.what());
      record_.diverged.insert(run.name);
      if (lock_) write_sweep_record(shared_.folder, record_);
      return true;
    }
  }

  RunOptions shared_;
  RunObserver& observer_;
  std::optional<RunFolder> lock_;  ///< in the first process alone, which writes the files
  std::optional<SweepRecord> stored_;
  SweepRecord record_;
  Grid grid_;
};

}  // namespace

SweepResult sweep(const SweepOptions& options, RunObserver& observer, const RunAnnouncer& announce) {
  return Sweep(options, observer).go(announce);
}

}  // namespace flashgrad::gpt::detail
