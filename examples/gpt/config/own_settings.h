// The settings that registered models and attention layers declare.
#pragma once

#include "settings.h"

namespace flashgrad::gpt::detail {

/// Those of every registered kind, with their defaults. A name that several kinds declare appears once.
std::vector<SettingDescription> all_own_settings();
bool is_own_setting(const std::string& name);
/// Whether the configuration's architecture or attention declares it.
bool has_own_setting(const ModelConfig& config, const std::string& name);

/// Those that the configuration's kinds declare, and any others that it holds because this program lacks their kind.
std::vector<SettingDescription> describe_own_settings(const ModelConfig& config);
/// Keeps the value in one spelling, so that equal values compare equal.
void assign_own_setting(ModelConfig& config, const std::string& name, const std::string& text);
/// Throws unless each value is declared by the configuration's kinds, and in range.
void check_own_settings(const ModelConfig& config);

}  // namespace flashgrad::gpt::detail
