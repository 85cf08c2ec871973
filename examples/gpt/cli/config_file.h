// What --config reads: TOML, in which a value may also go without its quotes.
#pragma once

#include <string>
#include <vector>

namespace flashgrad::gpt::cli {

struct ConfigEntry {
  std::string place;    ///< as in "run.toml, line 3"
  std::string section;  ///< empty before the first
  std::string key;      ///< empty for the section's own line
  std::vector<std::string> values;
  bool is_bare = false;  ///< so spaces may part several values
};

std::vector<ConfigEntry> read_config(const std::string& file);

}  // namespace flashgrad::gpt::cli
