#include "run_settings.h"

#include <fmt/format.h>

namespace flashgrad::gpt::detail {
namespace {

std::vector<SettingDescription> compared_settings(Settings settings) {
  // The steps of a timed run are one of its results.
  if (settings.minutes > 0) settings.steps = 0;
  if (settings.model.kv_heads == settings.model.heads) settings.model.kv_heads = 0;
  return setting_descriptions(settings);
}

/// The others change where and how the same steps are computed. A run cannot resume on a text that reads differently.
bool can_change_result(const SettingDescription& setting) {
  if (setting.group == "Hardware") return setting.name == "dtype";
  return setting.name != "save-every" && setting.name != "encoding";
}

/// A setting's values, by the steps that had been taken before each. No two neighbours are equal.
std::map<int64_t, std::string> values_by_step(const SettingDescription& setting,
                                              const std::vector<SettingChange>& changes) {
  std::map<int64_t, std::string> values;
  for (const SettingChange& change : changes) {
    if (change.name != setting.name) continue;
    values.emplace(0, change.before);
    values[change.step] = change.after;
  }
  values.emplace(0, setting.value);
  for (auto value = std::next(values.begin()); value != values.end();) {
    value = value->second == std::prev(value)->second ? values.erase(value) : std::next(value);
  }
  return values;
}

}  // namespace

RunSettings::RunSettings(const CheckpointInfo& newest, const std::optional<CheckpointInfo>& older) {
  const std::vector<SettingDescription> now = compared_settings(newest.settings);
  std::vector<SettingChange> known = newest.progress.changes;
  // Checkpoints of formats 1 and 2 record no changes, but two of them may still show one.
  for (const SettingDescription& old : older ? compared_settings(older->settings) : now) {
    const auto same = std::ranges::find(now, old.name, &SettingDescription::name);
    const bool is_known = std::ranges::count(known, old.name, &SettingChange::name) > 0;
    if (!older || is_known || same == now.end() || same->value == old.value) continue;
    known.push_back({older->progress.step, old.name, old.value, same->value});
  }

  for (const SettingDescription& setting : now) {
    const std::map<int64_t, std::string> by_step = values_by_step(setting, known);
    std::string& text = values.emplace_back(setting.name, by_step.at(0)).second;
    if (!can_change_result(setting)) continue;
    for (auto value = std::next(by_step.begin()); value != by_step.end(); ++value) {
      text += fmt::format(", {} after step {}", value->second, value->first);
      changes.push_back({value->first, setting.name, std::prev(value)->second, value->second});
    }
  }
}

}  // namespace flashgrad::gpt::detail
