// What the registries of models and of attention share.
#pragma once

#include <fmt/format.h>

#include <set>

#include "../config/settings.h"

namespace flashgrad::gpt::detail {

/// Throws unless flags can name this kind and each of its settings.
template <class Kind>
void check_kind(const char* function, const Kind& kind) {
  if (!kind.make) throw Error(fmt::format("{}: \"{}\" has no `make`", function, kind.name));
  if (kind.settings.empty()) return;
  std::set<std::string> taken = {"config",  "data",   "help",  "init-from",  "out",      "overwrite",
                                 "profile", "resume", "seeds", "stop-after", "val-data", "vary"};
  for (const SettingDescription& setting : setting_descriptions()) taken.insert(setting.name);
  for (const OwnSetting& setting : kind.settings) {
    const std::string& name = setting.name;
    if (name.empty() || name[0] == '-' ||
        name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") != name.npos) {
      throw Error(
          fmt::format(R"({}: a setting's name has lower-case letters, digits and "-", unlike "{}")", function, name));
    }
    if (!taken.insert(name).second) throw Error(fmt::format("{}: the flag --{} is taken", function, name));
  }
}

}  // namespace flashgrad::gpt::detail
