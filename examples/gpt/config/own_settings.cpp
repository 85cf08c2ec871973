#include "own_settings.h"

#include <fmt/format.h>

#include "../attention_registry.h"
#include "../model/model_registry.h"
#include "../util/setting.h"

namespace flashgrad::gpt {
namespace {

using detail::Field;

constexpr const char* own_group = "Own settings";

std::vector<OwnSetting> declared_by(const ModelConfig& config) {
  std::vector<OwnSetting> declared;
  if (const ModelKind* kind = detail::find_model_kind(config)) declared = kind->settings;
  if (const AttentionKind* kind = detail::find_attention_kind(config.attention)) {
    declared.insert(declared.end(), kind->settings.begin(), kind->settings.end());
  }
  return declared;
}

/// The field reads and writes the setting's `by_default`.
Field field_of(OwnSetting& setting) {
  const auto pointer = std::visit([](auto& value) { return decltype(Field::value)(&value); }, setting.by_default);
  return {setting.name.c_str(), pointer, setting.help.c_str(), setting.least,
          setting.most,         nullptr, setting.fixed,        own_group};
}

/// The declaration, with the configuration's value in place of the default.
OwnSetting with_value(const ModelConfig& config, const std::string& name) {
  for (OwnSetting& setting : declared_by(config)) {
    if (setting.name != name) continue;
    if (config.own_settings.contains(name)) field_of(setting).assign(config.own_settings.at(name));
    return setting;
  }
  throw Error(fmt::format("--{} is not a setting of --architecture {} or of --attention {}", name,
                          config.architecture_name(), config.attention));
}

}  // namespace

OwnSetting::Value ModelConfig::own_value(const std::string& name) const { return with_value(*this, name).by_default; }

std::vector<SettingDescription> detail::all_own_settings() {
  std::vector<SettingDescription> all;
  const auto add = [&](const char* flag, auto kinds) {
    for (auto& kind : kinds) {
      for (OwnSetting& setting : kind.settings) {
        if (std::ranges::count(all, setting.name, &SettingDescription::name) > 0) continue;
        all.push_back(field_of(setting).describe());
        all.back().help = fmt::format("For {} {}: {}", flag, kind.name, setting.help);
      }
    }
  };
  add("--architecture", model_kinds());
  add("--attention", attention_kinds());
  return all;
}

bool detail::is_own_setting(const std::string& name) {
  return std::ranges::count(all_own_settings(), name, &SettingDescription::name) > 0;
}

bool detail::has_own_setting(const ModelConfig& config, const std::string& name) {
  return std::ranges::count(declared_by(config), name, &OwnSetting::name) > 0;
}

std::vector<SettingDescription> detail::describe_own_settings(const ModelConfig& config) {
  std::map<std::string, SettingDescription> by_name;
  for (const auto& [name, value] : config.own_settings) {
    by_name[name] = {name, "NAME", own_group, "", value, Fixed::with_the_weights};
  }
  for (OwnSetting& setting : declared_by(config)) {
    SettingDescription description = field_of(setting).describe();
    if (config.own_settings.contains(setting.name)) description.value = config.own_settings.at(setting.name);
    by_name[setting.name] = description;
  }
  std::vector<SettingDescription> descriptions;
  descriptions.reserve(by_name.size());
  for (const auto& [name, description] : by_name) descriptions.push_back(description);
  return descriptions;
}

void detail::assign_own_setting(ModelConfig& config, const std::string& name, const std::string& text) {
  config.own_settings[name] = text;
  if (!has_own_setting(config, name)) return;
  OwnSetting parsed = with_value(config, name);
  config.own_settings[name] = field_of(parsed).text();
}

void detail::check_own_settings(const ModelConfig& config) {
  for (const auto& [name, value] : config.own_settings) with_value(config, name);
}

}  // namespace flashgrad::gpt
