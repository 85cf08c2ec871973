#include "groups.h"

#include <fmt/format.h>

#include "../store/sweep_record.h"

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

std::vector<SettingDescription> compared_settings(const StoredRun& run) {
  Settings settings = run.info.settings;
  // The steps of a timed run are one of its results.
  if (settings.minutes > 0) settings.steps = 0;
  if (settings.model.kv_heads == settings.model.heads) settings.model.kv_heads = 0;
  std::vector<SettingDescription> all = setting_descriptions(settings);
  if (!settings.init_from.empty()) all.push_back({.name = "init-from", .value = settings.init_from});
  return all;
}

/// Equal for the runs of one group.
Overrides identity_of(const StoredRun& run) {
  Overrides identity;
  for (const SettingDescription& setting : compared_settings(run)) identity["--" + setting.name] = setting.value;
  identity.erase("--seed");
  identity["text"] = run.info.progress.text_digest + run.info.tokenizer.unit();
  identity["parameters"] = std::to_string(run.parameters);
  return identity;
}

int64_t seed_of(const StoredRun* run) { return run->info.settings.seed; }

std::vector<double> best_losses(const Group& group) {
  std::vector<double> losses;
  losses.reserve(group.counted.size());
  for (const StoredRun* run : group.counted) losses.push_back(*run->results.lowest_val_loss);
  return losses;
}

void summarise(Group& group) {
  const bool some_finished = std::ranges::any_of(group.runs, &StoredRun::finished);
  for (const StoredRun* run : group.runs) {
    if (run->results.lowest_val_loss && run->finished == some_finished) group.counted.push_back(run);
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

Verdict judge(Group& group, const Group& first) {
  if (!difference_in_data(*group.runs[0], *first.runs[0]).empty()) return Verdict::other_data;
  if (!group.mean || !first.mean) return Verdict::unfinished;
  group.difference = *group.mean - *first.mean;
  if (!equally_far(group, first)) return Verdict::unfinished;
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

bool have_same_tokens(const Tokenizer& a, const Tokenizer& b) {
  if (a.kind() != b.kind()) return false;
  return a.kind() != Tokenizer::Kind::bpe || a.bpe_vocabulary()->merges == b.bpe_vocabulary()->merges;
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
  return runs;
}

std::string difference_in_data(const StoredRun& run, const StoredRun& other) {
  if (!run.in_bits_per_byte && !have_same_tokens(run.info.tokenizer, other.info.tokenizer)) return "kinds of token";
  if (run.info.progress.text_digest != other.info.progress.text_digest) return "texts";
  const Settings& settings = run.info.settings;
  const bool is_split = settings.val_data.empty() && settings.items == "none";
  return is_split && settings.split != other.info.settings.split ? "parts of the text (--split)" : "";
}

std::vector<std::pair<std::string, std::vector<std::string>>> differing_settings(
    const std::vector<const StoredRun*>& runs) {
  std::vector<std::pair<std::string, std::vector<std::string>>> columns;
  for (size_t i = 0; i < runs.size(); ++i) {
    for (const SettingDescription& setting : compared_settings(*runs[i])) {
      auto column = std::ranges::find_if(columns, [&](const auto& each) { return each.first == setting.name; });
      if (column == columns.end()) column = columns.insert(column, {setting.name, {runs.size(), "-"}});
      column->second[i] = setting.value;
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
      return identities[i] == identity && std::ranges::count(groups[i].runs, seed_of(&run), seed_of) == 0;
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
  for (size_t i = 1; i < groups.size(); ++i) groups[i].verdict = judge(groups[i], groups[0]);
  return groups;
}

}  // namespace flashgrad::gpt::detail
