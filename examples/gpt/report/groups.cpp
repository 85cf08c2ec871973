#include <fmt/format.h>

#include <cmath>
#include <numbers>
#include <numeric>

#include "../config/presets.h"
#include "../model/model_registry.h"
#include "runs.h"

namespace flashgrad::gpt::detail {
namespace {

double count_of(const std::vector<double>& values) { return static_cast<double>(values.size()); }

double mean_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / count_of(values);
}

/// The sample's, of at least two values.
double stddev_of(const std::vector<double>& values) {
  const double mean = mean_of(values);
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return std::sqrt(squares / (count_of(values) - 1));
}

double variance_of_mean(const std::vector<double>& values) { return std::pow(stddev_of(values), 2) / count_of(values); }

/// A 95% interval.
Interval around(double centre, double variance, double degrees) {
  const double margin = variance > 0 ? critical_t(degrees) * std::sqrt(variance) : 0;
  return {centre - margin, centre + margin};
}

/// Student's, for the mean of `values` less that of `baseline`, where they correspond one to one.
Interval paired_interval(const std::vector<double>& values, const std::vector<double>& baseline) {
  std::vector<double> differences = values;
  for (size_t i = 0; i < values.size(); ++i) differences[i] -= baseline[i];
  return around(mean_of(differences), variance_of_mean(differences), count_of(values) - 1);
}

/// Welch's, which lets the variances differ.
Interval unpaired_interval(const std::vector<double>& values, const std::vector<double>& baseline) {
  const double ours = variance_of_mean(values);
  const double theirs = variance_of_mean(baseline);
  const double degrees =
      std::pow(ours + theirs, 2) / (ours * ours / (count_of(values) - 1) + theirs * theirs / (count_of(baseline) - 1));
  return around(mean_of(values) - mean_of(baseline), ours + theirs, degrees);
}

bool may_have_same_text(const StoredRun& run, const StoredRun& other) {
  const CheckpointInfo& a = run.info;
  const CheckpointInfo& b = other.info;
  if (!a.progress.text_digest.empty() && !b.progress.text_digest.empty())
    return a.progress.text_digest == b.progress.text_digest;
  // One text gives one vocabulary, if it is made in the same way.
  const bool made_alike = a.settings.tokenizer == b.settings.tokenizer && have_same_source(run, other);
  if (made_alike && a.tokenizer.serialize() != b.tokenizer.serialize()) return false;
  return !have_same_tokens(a.tokenizer, b.tokenizer) || a.progress.text_tokens == b.progress.text_tokens;
}

bool was_evaluated_fully(const StoredRun& run) {
  const Settings& settings = run.info.settings;
  const int64_t by_default = most_validation_sequences({.model = settings.model});
  const int64_t sequences = latest_val_sequences(run.metrics);
  return most_validation_sequences(settings) >= by_default || (sequences > 0 && sequences < settings.eval_windows);
}

bool have_same_losses(const Metric& a, const Metric& b) {
  return a.train_loss == b.train_loss && (!a.val_loss || !b.val_loss || a.val_loss == b.val_loss);
}

/// A GPU's runs do not repeat bit for bit, so their losses cannot show that a model ignores one of the built-in flags.
/// Building both models can, if this program has their code.
bool ignores_differences(const StoredRun& run, const StoredRun& other) {
  const ModelConfig& config = run.info.settings.model;
  const double first_loss = run.metrics[0].train_loss;
  if (config.registered_name.empty() || run.parameters != other.parameters) return false;
  if (!run.settings.changes.empty() || !other.settings.changes.empty()) return false;
  if (std::abs(first_loss - other.metrics[0].train_loss) > 1e-4 * first_loss) return false;
  const std::vector<Setting> built_in = list_settings({});
  const auto differences = differing_settings({&run, &other});
  for (const auto& [name, values] : differences) {
    const auto setting = std::ranges::find(built_in, name, &Setting::name);
    if (setting == built_in.end() || setting->group != "Model" || name == "architecture" || name == "context")
      return false;
  }
  try {
    return !differences.empty() && build_same_model(config, other.info.settings.model);
  } catch (const Error&) {
    return false;  // It may need a GPU, or an attention that this program lacks.
  }
}

/// Empty, or what keeps two runs' losses from being compared, as in "texts". Where a text's digest is missing, its
/// length and its vocabulary stand in for that.
std::string difference_in_data(const StoredRun& run, const StoredRun& other) {
  const Settings& a = run.info.settings;
  const Settings& b = other.info.settings;
  if (!run.in_bits_per_byte && !have_same_tokens(run.info.tokenizer, other.info.tokenizer)) return "kinds of token";
  if (a.items != b.items) return "pieces of the text (--items)";
  if (run.info.tokenizer.keeps_items_as_given() != other.info.tokenizer.keeps_items_as_given())
    return "targets, as only one predicts an item's first token from an end token";
  const bool is_split = a.val_data.empty() && b.val_data.empty();
  if (is_split && a.items == "none" && (a.split != b.split || a.split_block != b.split_block))
    return "parts of the text (--split)";
  if (!may_have_same_text(run, other)) return "texts";
  if (is_split && a.items != "none" && !have_same_source(run, other))
    return "shares of the items, which depend on --init-from unless --val-data is given";
  return "";
}

/// For runs on the same data: whether they were evaluated on the same sequences, or else each on all of the validation
/// text or on as large a sample as a run takes by default.
bool have_comparable_evaluations(const StoredRun& run, const StoredRun& other) {
  const Settings& a = run.info.settings;
  const Settings& b = other.info.settings;
  if (a.model.context == b.model.context && have_same_tokens(run.info.tokenizer, other.info.tokenizer)) {
    const int64_t sequences = latest_val_sequences(run.metrics);
    const int64_t other_sequences = latest_val_sequences(other.metrics);
    return sequences > 0 && other_sequences > 0 ? sequences == other_sequences : a.eval_windows == b.eval_windows;
  }
  return was_evaluated_fully(run) && was_evaluated_fully(other);
}

/// For runs of one seed: whether the settings in which they differ made no difference to the training.
bool trained_alike(const StoredRun& run, const StoredRun& other) {
  if (!run.finished || !other.finished || run.metrics.size() != other.metrics.size()) return false;
  return std::ranges::equal(run.metrics, other.metrics, have_same_losses) || ignores_differences(run, other);
}

bool has_digest(const StoredRun& run) { return !run.info.progress.text_digest.empty(); }

/// The run that stands for a group's data: if possible one that has its text's digest.
const StoredRun& representative(const Group& group) {
  const auto found = std::ranges::find_if(group.runs, [](const StoredRun* run) { return has_digest(*run); });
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
  std::vector<double> speeds;
  for (const StoredRun* run : group.runs) {
    if (run->results.median_speed) speeds.push_back(*run->results.median_speed);
    if (run->judged_loss && run->finished == some_finished) group.counted.push_back(run);
  }
  std::ranges::sort(group.counted, {}, seed_of);
  if (!speeds.empty()) group.tokens_per_s = mean_of(speeds);
  if (!group.counted.empty()) group.mean = mean_of(best_losses(group));
  if (group.counted.size() > 1) group.stddev = stddev_of(best_losses(group));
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
    const auto same_seed = std::ranges::find(earlier.counted, seed_of(run), seed_of);
    if (same_seed == earlier.counted.end()) continue;
    if (!trained_alike(*run, **same_seed) || differing_settings({run, *same_seed}).empty()) return false;
    shares_seed = true;
  }
  return shares_seed && difference_in_data(representative(group), representative(earlier)).empty();
}

Verdict judge(Group& group, const Group& first) {
  if (!difference_in_data(representative(group), representative(first)).empty()) return Verdict::other_data;
  if (!group.mean || !first.mean) return Verdict::unfinished;
  if (!have_comparable_evaluations(*group.counted[0], *first.counted[0])) return Verdict::other_sequences;
  group.difference = *group.mean - *first.mean;
  if (!equally_far(group, first)) return Verdict::unfinished;
  if (group.repeats == 0U) return Verdict::no_effect;
  if (!group.stddev || !first.stddev) return Verdict::too_few_seeds;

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

}  // namespace

double critical_t(double degrees) {
  // With t = sqrt(degrees) tan(angle), the density of the angle's size is `peak` cos(angle)^(degrees - 1). Simpson's
  // rule integrates that, and since it only falls, Newton's method climbs from 0 to the root without passing it.
  const double peak =
      2 * std::numbers::inv_sqrtpi * std::exp(std::lgamma((degrees + 1) / 2) - std::lgamma(degrees / 2));
  const auto density = [&](double angle) { return peak * std::pow(std::cos(angle), degrees - 1); };
  constexpr int strips = 1000;
  double angle = 0;
  for (int iteration = 0; iteration < 12; ++iteration) {
    double sum = density(0) + density(angle);
    for (int i = 1; i < strips; ++i) sum += (i % 2 == 1 ? 4 : 2) * density(angle * i / strips);
    angle += (0.95 - sum * angle / (3 * strips)) / density(angle);
  }
  return std::sqrt(degrees) * std::tan(angle);
}

std::string data_caveat(const std::vector<StoredRun>& runs) {
  const auto known = std::ranges::find_if(runs, has_digest);
  const StoredRun& first = known != runs.end() ? *known : runs[0];
  for (const StoredRun& run : runs) {
    const std::string difference = difference_in_data(run, first);
    if (difference.empty()) continue;
    return fmt::format("{} and {} were trained on different {}, so their losses do not say which is better.",
                       first.name, run.name, difference);
  }
  const auto unknown = std::ranges::find_if_not(runs, has_digest);
  if (unknown == runs.end() || runs.size() == 1) return "";
  return fmt::format(
      "{} has no record of its text, so it is not shown that the runs had the same one. Nothing in their vocabularies "
      "or their counts of tokens says otherwise.",
      unknown->name);
}

std::vector<Group> group_runs(const std::vector<StoredRun>& runs) {
  std::vector<Group> groups;
  std::vector<Overrides> identities;
  for (const StoredRun& run : runs) {
    // A second run with one seed is a copy, or comes from changed code. Either way it is no further sample.
    const Overrides identity = identity_of(run);
    const auto takes = [&](size_t i) {
      return identities[i] == identity && std::ranges::count(groups[i].runs, seed_of(&run), seed_of) == 0 &&
             difference_in_data(run, representative(groups[i])).empty();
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
