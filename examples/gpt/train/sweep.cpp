#include "sweep.h"

#include <flashgrad/nn/distributed.h>

#include <algorithm>

#include "../data/items.h"
#include "../store/run_folder.h"
#include "../store/sweep_record.h"
#include "../trainer.h"
#include "../util/strings.h"
#include "plan.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;
using Grid = std::vector<std::vector<GridRun>>;

constexpr int64_t default_seeds = 3;

/// Puts back what a run sets for the whole process, so that the next starts as it would alone.
AtScopeEnd restore_process_settings() {
  return AtScopeEnd([threads = num_threads(), was_deterministic = deterministic()] {
    set_num_threads(threads);
    set_deterministic(was_deterministic);
  });
}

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

/// New runs cannot be compared with stored ones that had other flags. --encoding may change if the text stays the same.
void check_same_flags(const fs::path& folder, const Overrides& before, const Overrides& now) {
  for (const Overrides* flags : {&before, &now}) {
    for (const auto& flag : *flags) {
      const auto in = [&](const Overrides& side) {
        return side.contains(flag.first) ? fmt::format("--{} {}", flag.first, side.at(flag.first))
                                         : "no --" + flag.first;
      };
      if (in(before) == in(now) || (flag.first == "encoding" && flag.second != "bytes")) continue;
      fail(
          "{} holds a sweep with {}, and this one has {}. Only --vary and --seeds may change; choose "
          "another --out, or give --overwrite",
          folder.string(), in(before), in(now));
    }
  }
}

/// Flags that give the preset `fast` its original values: 600 steps, dropout throughout, and a lower rate for Muon.
Overrides with_original_fast_preset(Overrides flags) {
  Settings given{.lr = 0.01, .muon_lr = 0.04};
  apply_overrides(flags, given);
  if (given.minutes == 0) flags.emplace("steps", "600");
  flags.insert({{"dropout", "0.1"}, {"muon-lr", fmt::format("{}", given.muon_lr)}});
  return flags;
}

class Sweep {
 public:
  Sweep(const SweepOptions& options, const Observers& observers) : shared_(options.run), observers_(observers) {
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
    source_ = inputs_.source(record_.init_from);
    if (stored_ && !shared_.overwrite) {
      check_same_flags(folder, stored_->flags, record_.flags);
      record_.diverged = stored_->diverged;
      record_.replacing = stored_->replacing;
      for (const std::string& name : stored_->runs) {
        const auto info = stored_->has_started(folder, name) ? read_run_info(folder / name) : std::nullopt;
        if (!info) continue;
        check_same_text(folder / name, *info);
        check_same_source(folder / name, *info);
        if (!eval_windows_) eval_windows_ = info->settings.eval_windows;
        if (info->progress.run_id.empty()) old_runs_.emplace(info->settings.preset, info->settings);
      }
    }
    grid_ = make_grid(record_.flags, record_.vary, record_.seeds,
                      source_ ? std::optional(source_->model->config()) : std::nullopt);
  }

  SweepResult go(SweepObserver& follower) {
    for (const std::vector<GridRun>& runs : grid_) dry_run(runs.front());
    claim_folders();

    // Seed by seed, so that a sweep that is cut short can already be compared, and changes in the machine's load affect
    // all groups alike.
    SweepResult result;
    result.seeds = record_.seeds;
    size_t number = 0;
    for (int64_t seed = 0; seed < record_.seeds && !result.stopped; ++seed) {
      for (size_t i = 0; i < grid_.size() && !result.stopped; ++i) {
        follower.run_begins(place() / grid_[i][seed].name, ++number, grid_.size() * record_.seeds);
        const std::optional<RunResult> run = carry_out(grid_[i][seed]);
        follower.run_ended(run);
        // Only rank 0 knows of a run that was stopped at its last step, before it could replace another.
        result.stopped = run && distributed::all_reduce(run->outcome == RunResult::stopped ? 1.0 : 0.0) > 0;
      }
    }
    result.folder = place();
    size_t diverged = 0;
    for (const std::vector<GridRun>& runs : grid_) {
      for (const GridRun& run : runs) {
        if (has_started(run.name)) result.folders.push_back(result.folder / run.name);
        diverged += record_.diverged.count(run.name);
      }
    }
    result.kept_earlier_sweep = record_.has_replaced_nothing(result.folder);
    result.all_diverged = diverged == grid_.size() * record_.seeds;
    distributed::barrier();  // No rank may still be reading what is about to change.
    if (result.kept_earlier_sweep) {
      save(*record_.earlier);
      for (const fs::path& unstepped : std::exchange(result.folders, {})) remove_run(unstepped);
    } else if (!result.stopped && !result.all_diverged) {
      remove_replaced_runs();
    }
    return result;
  }

 private:
  fs::path place() { return lock_ ? lock_->path() : shared_.folder; }
  bool has_started(const std::string& name) { return record_.has_started(place(), name); }

  void save(const SweepRecord& record) {
    if (lock_) lock_->write([&](const fs::path& folder) { write_sweep_record(folder, record); });
  }

  Overrides encoding_flag() const {
    return record_.flags.contains("encoding") ? Overrides{*record_.flags.find("encoding")} : Overrides{};
  }

  // Texts and sources are known by their content, so they may have moved, and may not have changed.
  void check_same_text(const fs::path& run, CheckpointInfo info) {
    info.settings.data = record_.data;
    info.settings.val_data = record_.val_data;
    apply_overrides(encoding_flag(), info.settings);
    RunObserver silent;
    explaining(run.string() + " cannot be ranked with new runs: ",
               [&] { read_same_texts(run, info, inputs_, silent); });
  }

  void check_same_source(const fs::path& run, const CheckpointInfo& info) const {
    const std::string now = source_ ? "--init-from " + record_.init_from : "no --init-from";
    if (!info.progress.run_id.empty() || info.settings.init_from.empty() || !source_) {
      const bool had_source = !info.progress.source_digest.empty() || !info.settings.init_from.empty();
      if (source_ ? info.progress.source_digest == source_->digest : !had_source) return;
      fail(
          "{} started from other weights than new runs would, with {}. Give the source that it had, "
          "which sweep --resume does unless that has changed; choose another --out; or give --overwrite",
          run.string(), now);
    }
    // Before format 3, a run knew only its source's path.
    std::error_code missing;
    if (equivalent(source_->path, info.settings.init_from, missing) &&
        last_write_time(source_->path) <= last_write_time(any_checkpoint(run).value_or(run))) {
      return;
    }
    fail(
        "{} started from {}, which has since been moved or written again, so its weights may differ "
        "from those of {}. Choose another --out, or give --overwrite",
        run.string(), info.settings.init_from, now);
  }

  RunOptions new_run(const GridRun& run, const fs::path& folder) const {
    RunOptions options{.folder = folder,
                       .data = record_.data,
                       .val_data = record_.val_data,
                       .overrides = run.overrides,
                       .overwrite = record_.replacing.contains(run.name),
                       .init_from = record_.init_from,
                       .stop_after = shared_.stop_after,
                       .profile = shared_.profile};
    if (source_ && eval_windows_) options.overrides.emplace("eval-windows", std::to_string(*eval_windows_));
    const std::string preset = run.overrides.contains("preset") ? run.overrides.at("preset") : "auto";
    const auto old = old_runs_.find(preset);
    if (old == old_runs_.end()) return options;
    if (preset == "fast") options.overrides = with_original_fast_preset(options.overrides);
    options.overrides.emplace("split", old->second.split);
    if (run.overrides.contains("items")) options.overrides["items"] = with_exact_separator(run.overrides.at("items"));
    return options;
  }

  /// Takes a run as far as its first step, so that a mistake in the last combination does not wait for all the others.
  void dry_run(const GridRun& run) {
    const AtScopeEnd restored = restore_process_settings();
    const RunOptions options = new_run(run, shared_.folder);
    Settings settings;
    apply_overrides(options.overrides, settings);
    RunObserver silent;
    const size_t varied = run.name.rfind(",seed=");
    explaining(varied == std::string::npos ? "" : "with " + run.name.substr(0, varied) + ": ", [&] {
      const Plan plan = plan_new_run(options, settings, inputs_, prepare_hardware(settings), silent);
      const Trainer trainer(*plan.model, plan.info.settings, plan.corpus.train);
      if (!eval_windows_) eval_windows_ = plan.info.settings.eval_windows;
    });
  }

  void claim_folders() {
    std::vector<std::string> others = stored_ ? stored_->runs : std::vector<std::string>{};
    record_.runs.clear();
    for (const std::vector<GridRun>& runs : grid_) {
      for (const GridRun& run : runs) {
        record_.runs.push_back(run.name);
        if (std::erase(others, run.name) > 0 || shared_.overwrite || !has_started(run.name)) continue;
        throw Error((place() / run.name).string() +
                    " holds a run that is not this sweep's. Move it, or give --overwrite");
      }
    }
    if (shared_.overwrite) {
      others.insert(others.end(), record_.runs.begin(), record_.runs.end());
      for (const auto& [name, run_id] : stored_.value_or(SweepRecord()).replacing) others.push_back(name);
      for (const std::string& name : others) {
        if (const auto run_id = run_id_in(place() / name)) record_.replacing[name] = *run_id;
      }
      if (stored_) record_.earlier = std::make_shared<const SweepRecord>(*stored_);
    } else {
      record_.runs.insert(record_.runs.end(), others.begin(), others.end());
    }

    distributed::barrier();  // No rank may still be reading what is about to change.
    keep_source_from_replacement();
    save(record_);
    distributed::barrier();
  }

  /// A source among the runs that are to be replaced is copied, so that the sweep can be resumed and extended.
  void keep_source_from_replacement() {
    const auto holds_source = [&](const auto& run) {
      std::error_code missing;
      return equivalent(place() / run.first, canonical(source_->path, missing).parent_path(), missing);
    };
    if (!source_ || std::ranges::none_of(record_.replacing, holds_source)) return;
    const fs::path copy = fs::path("source-" + source_->digest) / source_->path.filename();
    if (lock_ && !exists(place() / copy)) {
      lock_->write([&](const fs::path& folder) {
        const fs::path kept = folder / copy.parent_path();
        create_directory(kept);
        const CheckpointInfo info = read_checkpoint_info(source_->path);
        save_private_file(kept, info, source_->items);
        copy_file(source_->path, kept / ".partial", fs::copy_options::overwrite_existing);
        rename(kept / ".partial", folder / copy);
      });
    }
    record_.init_from = absolute(place() / copy);
    observers_.progress.notice("--init-from is one of the runs to be replaced, so the sweep keeps it as " +
                               (place() / copy).string());
  }

  void remove_run(const fs::path& folder) const {
    if (!lock_) return;
    RunFolder(folder).remove_run();
    std::error_code holds_other_files;
    fs::remove(folder, holds_other_files);
  }

  /// Removes the old runs that are outside the new grid. An old run stays if its replacement diverged before saving.
  void remove_replaced_runs() {
    if (!lock_ || (record_.replacing.empty() && !record_.earlier)) return;
    for (const auto& [name, run_id] : std::exchange(record_.replacing, {})) {
      const fs::path folder = place() / name;
      if (run_id_in(folder) != run_id) continue;
      if (std::ranges::count(record_.runs, name) > 0) {
        record_.replacing[name] = run_id;
        continue;
      }
      remove_run(folder);
    }
    record_.earlier = nullptr;
    save(record_);
  }

  /// Empty if the run diverges.
  std::optional<RunResult> carry_out(const GridRun& run) {
    const fs::path folder = place() / run.name;
    if (record_.diverged.contains(run.name)) {
      observers_.progress.notice("a run that has diverged before is not tried again");
      return {};
    }
    const AtScopeEnd restored = restore_process_settings();
    const RunOptions resumption{.folder = folder,
                                .data = record_.data,
                                .val_data = record_.val_data,
                                .overrides = encoding_flag(),
                                .resume = true,
                                .stop_after = shared_.stop_after,
                                .profile = shared_.profile};
    try {
      return train_on(inputs_, has_started(run.name) ? resumption : new_run(run, folder), observers_);
    } catch (const Diverged& error) {
      observers_.progress.notice(error.what());
      record_.diverged.insert(run.name);
      save(record_);
      return {};
    }
  }

  RunOptions shared_;
  Observers observers_;
  std::optional<RunFolder> lock_;  ///< in rank 0 alone, which writes the files
  std::optional<SweepRecord> stored_;
  SweepRecord record_;
  Inputs inputs_{true};
  std::shared_ptr<const SourceModel> source_;
  /// From before format 3, by preset. New runs take their hyperparameters, and cut and split the text as they do.
  std::map<std::string, Settings> old_runs_;
  /// The first run's --eval-windows, for all. A large model's default depends on its steps, which a sweep may vary.
  std::optional<int64_t> eval_windows_;
  Grid grid_;
};

}  // namespace

SweepResult sweep(const SweepOptions& options, const Observers& observers, SweepObserver& follower) {
  return Sweep(options, observers).go(follower);
}

}  // namespace flashgrad::gpt::detail
