#include "groups.h"

#include <fmt/format.h>

#include "../store/sweep_record.h"
#include "likeness.h"
#include "short_names.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

std::optional<fs::path> latest_checkpoint(const fs::path& folder) {
  for (const Which which : {Which::last, Which::best}) {
    if (std::error_code ignored; exists(checkpoint_path(folder, which), ignored)) return checkpoint_path(folder, which);
  }
  return {};
}

/// The folders of a sweep's runs that have started, or else `path` itself.
std::vector<fs::path> runs_in(const fs::path& path) {
  // A shell's `sweep/*` also names the sweep's own files.
  if (std::error_code ignored; is_regular_file(path, ignored) && enclosing_sweep(path)) return {};
  const std::optional<SweepRecord> sweep = latest_checkpoint(path) ? std::nullopt : read_sweep_record(path);
  if (!sweep) return {path};
  std::vector<fs::path> folders;
  for (const std::string& name : sweep->runs) {
    if (sweep->has_started(path, name)) folders.push_back(path / name);
  }
  return folders;
}

/// The folder's checkpoint other than `file`. A comparison can do without it.
std::optional<CheckpointInfo> other_checkpoint(const fs::path& folder, const fs::path& file) try {
  const fs::path best = checkpoint_path(folder, Which::best);
  return file != best ? std::optional(read_checkpoint_info(best)) : std::nullopt;
} catch (const Error&) {
  return {};
}

/// Gives each run that started from stored weights a setting "init-from", which is equal where those weights are. It
/// is the name of their folder, and no path.
void name_sources(std::vector<StoredRun>& runs) {
  std::vector<const StoredRun*> sources;
  std::vector<fs::path> folders;
  std::vector<std::pair<StoredRun*, size_t>> tuned;
  for (StoredRun& run : runs) {
    const fs::path file = run.info.settings.init_from;
    if (file.empty() && run.info.progress.source_digest.empty()) continue;
    const auto same =
        std::ranges::find_if(sources, [&](const StoredRun* each) { return have_same_source(run, *each); });
    tuned.emplace_back(&run, same - sources.begin());
    if (same != sources.end()) continue;
    sources.push_back(&run);
    const bool is_usual =
        file.stem() == "best" || file.stem() == "last" || file.filename().string().starts_with("model.");
    folders.push_back(file.empty() ? "/source" : is_usual ? file.parent_path() : file);
  }
  const std::vector<std::string> names = short_names(folders);
  for (const auto& [run, source] : tuned) {
    const bool is_shared = std::ranges::count(names, names[source]) > 1;
    run->settings.values.emplace_back("init-from", names[source] + (is_shared ? fmt::format(" #{}", source + 1) : ""));
  }
}

/// The best of more evaluations is lower by luck alone. So among runs of one length, each counts only its evaluations
/// that are nearest to those of the run with the fewest.
void choose_judged_losses(std::vector<StoredRun>& runs) {
  std::map<int64_t, int64_t> longest_interval;  // by the runs' steps
  for (const StoredRun& run : runs) {
    int64_t& interval = longest_interval[run.info.settings.steps];
    if (run.finished) interval = std::max(interval, run.info.settings.eval_every);
  }
  for (StoredRun& run : runs) {
    run.judged_loss = run.results.lowest_val_loss;
    const int64_t interval = longest_interval.at(run.info.settings.steps);
    if (!run.finished || run.info.settings.eval_every == interval || interval < 1) continue;
    std::map<int64_t, double> losses;
    for (const Metric& metric : run.metrics) {
      if (metric.val_loss) losses[metric.step] = *metric.val_loss;
    }
    double best = losses.rbegin()->second;
    for (int64_t step = interval; step < losses.rbegin()->first; step += interval) {
      auto nearest = losses.lower_bound(step);
      if (nearest != losses.begin() && step - std::prev(nearest)->first < nearest->first - step) --nearest;
      best = std::min(best, nearest->second);
    }
    run.judged_loss = best;
  }
}

/// The run that speaks for a group's data: if possible one that has its text's digest.
const StoredRun& witness_of(const Group& group) {
  const auto has_digest = [](const StoredRun* run) { return !run->info.progress.text_digest.empty(); };
  const auto found = std::ranges::find_if(group.runs, has_digest);
  return found != group.runs.end() ? **found : *group.runs[0];
}

/// Equal for the runs of one group, which also share their data.
Overrides identity_of(const StoredRun& run) {
  Overrides identity(run.settings.values.begin(), run.settings.values.end());
  identity.erase("seed");
  identity["the parameters"] = std::to_string(run.parameters);
  return identity;
}

int64_t seed_of(const StoredRun* run) { return run->info.settings.seed; }

std::vector<double> best_losses(const Group& group) {
  std::vector<double> losses;
  losses.reserve(group.counted.size());
  for (const StoredRun* run : group.counted) losses.push_back(*run->judged_loss);
  return losses;
}

void summarise(Group& group) {
  const bool some_finished = std::ranges::any_of(group.runs, &StoredRun::finished);
  for (const StoredRun* run : group.runs) {
    if (run->judged_loss && run->finished == some_finished) group.counted.push_back(run);
  }
  std::ranges::sort(group.counted, {}, seed_of);
  if (!group.counted.empty()) group.mean = mean_of(best_losses(group));
  if (group.counted.size() > 1) group.deviation = deviation_of(best_losses(group));
}

/// Whether all have finished, or else stand at one step.
bool equally_far(const Group& group, const Group& first) {
  if (group.counted[0]->finished && first.counted[0]->finished) return true;
  const auto level = [&](const StoredRun* run) { return run->results.steps == first.counted[0]->results.steps; };
  return std::ranges::all_of(group.counted, level) && std::ranges::all_of(first.counted, level);
}

/// Whether the groups' settings differ, and yet each seed that both have finished gave the same training.
bool is_repeat(const Group& group, const Group& earlier) {
  bool shares_seed = false;
  for (const StoredRun* run : group.counted) {
    const auto twin = std::ranges::find(earlier.counted, seed_of(run), seed_of);
    if (twin == earlier.counted.end()) continue;
    if (!trained_alike(*run, **twin) || differing_settings({run, *twin}).empty()) return false;
    shares_seed = true;
  }
  return shares_seed && difference_in_data(witness_of(group), witness_of(earlier)).empty();
}

Verdict judge(Group& group, const Group& first) {
  if (!difference_in_data(witness_of(group), witness_of(first)).empty()) return Verdict::other_data;
  if (!group.mean || !first.mean) return Verdict::unfinished;
  if (!have_like_windows(*group.counted[0], *first.counted[0])) return Verdict::other_windows;
  group.difference = *group.mean - *first.mean;
  if (!equally_far(group, first)) return Verdict::unfinished;
  if (group.repeats == 0U) return Verdict::no_effect;
  if (!group.deviation || !first.deviation) return Verdict::too_few_seeds;

  group.paired = std::ranges::equal(group.counted, first.counted, {}, seed_of, seed_of);
  group.interval = (group.paired ? paired_interval : unpaired_interval)(best_losses(group), best_losses(first));
  return group.interval->high < 0 ? Verdict::better : group.interval->low > 0 ? Verdict::worse : Verdict::within_noise;
}

/// The settings that tell the runs apart. `briefly` leaves out those that follow another by default.
std::vector<std::string> labels_of(const std::vector<const StoredRun*>& runs, bool briefly) {
  std::vector<std::string> labels(runs.size());
  std::set<std::string> left_out = {"seed"};
  for (const auto& [name, values] : differing_settings(runs)) {
    if (left_out.contains(name)) continue;
    if (briefly && name == "lr") left_out.insert("muon-lr");
    if (briefly && name == "dropout") left_out.insert("attention-dropout");
    for (size_t i = 0; i < runs.size(); ++i) {
      if (values[i] != "-") labels[i] += fmt::format("{}{}={}", labels[i].empty() ? "" : " ", name, values[i]);
    }
  }
  return labels;
}

/// Where the settings do not tell groups apart, a run's folder does.
void label(std::vector<Group>& groups) {
  std::vector<const StoredRun*> firsts;
  firsts.reserve(groups.size());
  for (const Group& group : groups) firsts.push_back(group.runs[0]);
  std::vector<std::string> labels = labels_of(firsts, true);
  if (std::set(labels.begin(), labels.end()).size() < labels.size()) labels = labels_of(firsts, false);
  for (size_t i = 0; i < groups.size(); ++i) {
    const bool unique = std::ranges::count(labels, labels[i]) == 1;
    groups[i].label = labels[i].empty() ? firsts[i]->name : unique ? labels[i] : labels[i] + " in " + firsts[i]->name;
  }
  if (groups.size() == 1) groups[0].label = "all";
}

/// What turns the run's losses into bits a byte. Runs of format 1 do not say.
std::optional<double> bits_per_byte_factor(const StoredRun& run) {
  std::optional<double> factor;
  for (const Metric& metric : run.metrics) {
    if (metric.val_loss > 0 && metric.val_bits_per_byte) factor = *metric.val_bits_per_byte / *metric.val_loss;
  }
  return factor;
}

void convert_if_tokens_differ(std::vector<StoredRun>& runs) {
  const auto differs = [&](const StoredRun& run) {
    return !have_same_tokens(run.info.tokenizer, runs[0].info.tokenizer);
  };
  const auto can_convert = [](const StoredRun& run) { return bits_per_byte_factor(run).has_value(); };
  if (std::ranges::none_of(runs, differs) || !std::ranges::all_of(runs, can_convert)) return;
  for (StoredRun& run : runs) {
    const double factor = bits_per_byte_factor(run).value_or(1);
    for (Metric& metric : run.metrics) {
      metric.train_loss *= factor;
      if (metric.val_loss) *metric.val_loss *= factor;
    }
    run.results = Results(run.metrics);
    run.in_bits_per_byte = true;
  }
}

}  // namespace

StoredRun::StoredRun(const fs::path& folder) : name(folder.string()), results(metrics) {
  const std::optional<fs::path> checkpoint = latest_checkpoint(folder);
  if (!checkpoint) throw Error(fmt::format("{} is not a run's folder: it has no checkpoint", name));
  info = read_checkpoint_info(*checkpoint);
  std::optional<CheckpointInfo> older = other_checkpoint(folder, *checkpoint);
  if (older && older->progress.step > info.progress.step) std::swap(info, *older);
  settings = RunSettings(info, older);
  parameters = count_stored_weights(*checkpoint);
  metrics = comparable(read_metrics(folder));
  results = Results(metrics);
  finished = !metrics.empty() && metrics.back().step >= info.settings.steps && metrics.back().val_loss;
}

std::vector<StoredRun> read_runs(const std::vector<fs::path>& folders) {
  std::vector<StoredRun> runs;
  std::set<fs::path> seen;
  for (const fs::path& path : folders) {
    for (const fs::path& folder : runs_in(path)) {
      StoredRun run(folder);
      if (seen.insert(canonical(folder)).second) runs.push_back(std::move(run));
    }
  }
  if (runs.empty()) throw Error("there are no runs to compare");
  convert_if_tokens_differ(runs);
  name_sources(runs);
  choose_judged_losses(runs);
  return runs;
}

std::vector<std::pair<std::string, std::vector<std::string>>> differing_settings(
    const std::vector<const StoredRun*>& runs) {
  std::vector<std::pair<std::string, std::vector<std::string>>> columns;
  for (size_t i = 0; i < runs.size(); ++i) {
    for (const auto& setting : runs[i]->settings.values) {
      auto column = std::ranges::find_if(columns, [&](const auto& each) { return each.first == setting.first; });
      if (column == columns.end()) column = columns.insert(column, {setting.first, {runs.size(), "-"}});
      column->second[i] = setting.second;
    }
  }
  std::erase_if(columns, [](const auto& column) {
    return std::ranges::count(column.second, column.second[0]) == std::ssize(column.second);
  });
  return columns;
}

std::vector<Group> group_runs(const std::vector<StoredRun>& runs) {
  std::vector<Group> groups;
  std::vector<Overrides> identities;
  for (const StoredRun& run : runs) {
    // A second run with one seed is a copy, or comes from changed code. Either way it is no further sample.
    const Overrides identity = identity_of(run);
    const auto takes = [&](size_t i) {
      return identities[i] == identity && std::ranges::count(groups[i].runs, seed_of(&run), seed_of) == 0 &&
             difference_in_data(run, witness_of(groups[i])).empty();
    };
    size_t i = 0;
    while (i < groups.size() && !takes(i)) ++i;
    if (i == groups.size()) {
      groups.emplace_back();
      identities.push_back(identity);
    }
    groups[i].runs.push_back(&run);
  }
  label(groups);
  for (Group& group : groups) summarise(group);
  if (groups[0].mean) groups[0].difference = 0;
  for (size_t i = 1; i < groups.size(); ++i) {
    for (size_t earlier = 0; earlier < i && !groups[i].repeats; ++earlier) {
      if (is_repeat(groups[i], groups[earlier])) groups[i].repeats = earlier;
    }
    groups[i].verdict = judge(groups[i], groups[0]);
  }
  return groups;
}

}  // namespace flashgrad::gpt::detail
