#include "runs.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "../store/run_folder.h"
#include "../store/sweep_record.h"
#include "../train/findings.h"
#include "../util/strings.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

std::vector<Setting> compared_settings(Settings settings) {
  // The steps of a timed run are one of its results.
  if (settings.minutes > 0) settings.steps = 0;
  if (settings.model.kv_heads == settings.model.heads) settings.model.kv_heads = 0;
  return list_settings(settings);
}

/// The others change where and how the same steps are computed. A run cannot resume on a text that reads differently.
bool can_change_result(const Setting& setting) {
  if (setting.group == "Hardware") return setting.name == "dtype";
  return setting.name != "save-every" && setting.name != "report-answers" && setting.name != "encoding";
}

/// A setting's values, by the steps that had been taken before each. No two neighbours are equal.
std::map<int64_t, std::string> values_by_step(const Setting& setting, const std::vector<SettingChange>& changes) {
  std::map<int64_t, std::string> values;
  for (const SettingChange& change : changes) {
    if (change.name != setting.name) continue;
    values.emplace(0, change.before);
    values[change.step] = change.after;
  }
  values.emplace(0, setting.value);
  for (auto value = std::next(values.begin()); value != values.end();)
    value = value->second == std::prev(value)->second ? values.erase(value) : std::next(value);
  return values;
}

/// The folders of a sweep's runs that have started, or else `path` itself.
std::vector<fs::path> runs_in(const fs::path& path) {
  // A shell's `sweep/*` also names the sweep's own files.
  if (std::error_code ignored; is_regular_file(path, ignored) && enclosing_sweep(path)) return {};
  const std::optional<SweepRecord> sweep = any_checkpoint(path) ? std::nullopt : read_sweep_record(path);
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

/// Before format 3, a run could store the dtype "auto". Newer runs count as equal to it if "auto" gave them the same
/// dtype.
void match_stored_auto(std::vector<StoredRun>& runs) {
  if (std::ranges::none_of(runs, [](const StoredRun& run) { return run.info.settings.dtype == "auto"; })) return;
  for (StoredRun& run : runs) {
    const std::string& device = run.info.progress.dtype_chosen_for;
    for (auto& [name, value] : run.settings.values) {
      if (name == "dtype" && !device.empty() && (value == "float32" || (device == "cuda" && value == "bfloat16")))
        value = run.info.settings.dtype = "auto";
    }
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

/// What turns the run's losses into bits per byte. Runs of format 1 do not say.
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

Results::Results(const std::vector<Metric>& metrics) {
  if (metrics.empty()) return;
  steps = std::to_string(metrics.back().step);
  time = short_duration(metrics.back().elapsed_s);

  std::vector<double> speeds;
  speeds.reserve(metrics.size());
  double best = INFINITY;
  for (const Metric& metric : metrics) {
    speeds.push_back(metric.tokens_per_s);
    if (!metric.val_loss) continue;
    val_loss = fmt::format("{:.4f}", *metric.val_loss);
    if (*metric.val_loss < best) {
      best = *metric.val_loss;
      lowest_val_loss = best;
      best_val_loss = val_loss;
      best_step = std::to_string(metric.step);
      right_share = metric.answered_items > 0 ? detail::right_share(metric.right_answers, metric.answered_items) : "-";
    }
  }
  const auto median = speeds.begin() + std::ssize(speeds) / 2;
  std::nth_element(speeds.begin(), median, speeds.end());
  median_speed = *median;
  tokens_per_s = short_number(*median);

  const int64_t latest = std::clamp<int64_t>(std::ssize(metrics) / 10, 1, 20);
  double sum = 0;
  for (auto metric = metrics.end() - latest; metric != metrics.end(); ++metric) sum += metric->train_loss;
  train_loss = fmt::format("{:.4f}", sum / static_cast<double>(latest));
}

RunSettings::RunSettings(const CheckpointInfo& newest, const std::optional<CheckpointInfo>& older) {
  const std::vector<Setting> now = compared_settings(newest.settings);
  std::vector<SettingChange> known = newest.progress.changes;
  // Checkpoints of formats 1 and 2 record no changes, but two of them may still show one.
  for (const Setting& old : older ? compared_settings(older->settings) : now) {
    const auto same = std::ranges::find(now, old.name, &Setting::name);
    const bool is_known = std::ranges::count(known, old.name, &SettingChange::name) > 0 ||
                          (old.name == "dtype" && !newest.progress.dtype_chosen_for.empty());
    if (!older || is_known || same == now.end() || same->value == old.value) continue;
    known.push_back({older->progress.step, old.name, old.value, same->value});
  }

  for (const Setting& setting : now) {
    const std::map<int64_t, std::string> by_step = values_by_step(setting, known);
    std::string& text = values.emplace_back(setting.name, by_step.at(0)).second;
    if (!can_change_result(setting)) continue;
    for (auto value = std::next(by_step.begin()); value != by_step.end(); ++value) {
      text += fmt::format(", {} after step {}", value->second, value->first);
      changes.push_back({value->first, setting.name, std::prev(value)->second, value->second});
    }
  }
}

std::vector<std::string> short_names(const std::vector<fs::path>& paths) {
  std::vector<std::vector<std::string>> endings;  // of each path, from its last name to all of them
  std::map<std::string, std::set<fs::path>> owners;
  for (const fs::path& path : paths) {
    const fs::path whole = (absolute(path) / "").lexically_normal().parent_path().relative_path();
    std::vector<std::string>& own = endings.emplace_back();
    for (fs::path rest = whole; !rest.empty(); rest = rest.parent_path()) {
      own.push_back(rest.filename().string() + (own.empty() ? "" : "/" + own.back()));
      owners[own.back()].insert(whole);
    }
    if (own.empty()) own.emplace_back("/");
  }
  std::vector<std::string> names;
  names.reserve(paths.size());
  for (const std::vector<std::string>& own : endings) {
    const auto is_unique = [&](const std::string& ending) { return owners[ending].size() == 1; };
    names.push_back(*std::find_if(own.begin(), own.end() - 1, is_unique));
  }
  return names;
}

bool have_same_tokens(const Tokenizer& a, const Tokenizer& b) {
  if (a.kind() != b.kind()) return false;
  return a.kind() != Tokenizer::Kind::bpe || a.bpe_vocabulary()->merges == b.bpe_vocabulary()->merges;
}

bool have_same_source(const StoredRun& run, const StoredRun& other) {
  const std::string& digest = run.info.progress.source_digest;
  const std::string& other_digest = other.info.progress.source_digest;
  if (!digest.empty() && !other_digest.empty()) return digest == other_digest;
  const std::string& path = run.info.settings.init_from;
  return path == other.info.settings.init_from && (!path.empty() || digest == other_digest);
}

StoredRun::StoredRun(const fs::path& folder) : name(folder.string()), results(metrics) {
  const std::optional<fs::path> checkpoint = any_checkpoint(folder);
  if (!checkpoint) fail("{} is not a run's folder: it has no checkpoint", name);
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
  match_stored_auto(runs);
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

}  // namespace flashgrad::gpt::detail
