#include <algorithm>
#include <set>

#include "../util/strings.h"
#include "sweep.h"

namespace flashgrad::gpt::detail {
namespace {

constexpr double most_runs = 10000;

struct Varied {
  std::string name;
  std::vector<std::string> values;
};

void check_variable(const std::string& name) {
  if (name == "seed") throw Error("--vary does not take the seed: give --seeds N, which count up from --seed");
  std::string names;
  for (const Setting& setting : all_settings()) {
    if (setting.name == name) return;
    if (setting.name != "seed") names += (names.empty() ? "" : ", ") + setting.name;
  }
  fail("--vary must name one of {}, not \"{}\"", names, name);
}

Varied parse_varied(const std::string& text) {
  const size_t equals = text.find('=');
  if (equals == std::string::npos) throw Error("--vary is written NAME=A,B, not \"" + text + "\"");
  Varied varied{trimmed(text.substr(0, equals))};
  std::replace(varied.name.begin(), varied.name.end(), '_', '-');
  check_variable(varied.name);
  std::set<std::string> seen;
  for (size_t start = equals + 1, end = 0; start <= text.size(); start = end + 1) {
    end = std::min(text.find(',', start), text.size());
    const std::string& value = varied.values.emplace_back(trimmed(text.substr(start, end - start)));
    if (value.empty()) throw Error("--vary " + text + " has an empty value");
    if (!seen.insert(value).second) fail("--vary {} has {} twice", text, value);
  }
  return varied;
}

std::vector<Overrides> combinations(const std::vector<std::string>& vary, int64_t seeds) {
  std::vector<Overrides> all(1);
  for (const std::string& text : vary) {
    const Varied varied = parse_varied(text);
    if (all[0].contains(varied.name)) throw Error("--vary names " + varied.name + " twice");
    if (static_cast<double>(all.size() * varied.values.size()) * static_cast<double>(seeds) > most_runs)
      fail("--vary and --seeds ask for more than {} runs", most_runs);
    std::vector<Overrides> longer;
    for (const Overrides& start : all) {
      for (const std::string& value : varied.values) longer.emplace_back(start)[varied.name] = value;
    }
    all = std::move(longer);
  }
  return all;
}

/// Characters that are unsafe in a file name are percent-encoded.
std::string folder_name(const Overrides& combination, int64_t seed) {
  std::string name;
  for (const auto& [setting, value] : combination) {
    name += setting + "=";
    for (const unsigned char letter : value) {
      const bool plain =
          letter < 128 && (std::isalnum(letter) != 0 || std::string_view(".:+-_").find(letter) != std::string::npos);
      name += plain ? std::string(1, letter) : fmt::format("%{:02X}", letter);
    }
    name += ",";
  }
  return fmt::format("{}seed={}", name, seed);
}

}  // namespace

std::vector<std::vector<GridRun>> make_grid(const Overrides& shared, const std::vector<std::string>& vary,
                                            int64_t seeds, const std::optional<ModelConfig>& source) {
  if (seeds < 1 || static_cast<double>(seeds) > most_runs)
    fail("--seeds must be between 1 and {}, not {}", most_runs, seeds);
  std::vector<std::vector<GridRun>> grid;
  std::set<Overrides> seen;
  std::map<std::string, bool> used;
  for (Overrides& combination : combinations(vary, seeds)) {
    Overrides overrides = combination;
    overrides.insert(shared.begin(), shared.end());
    Settings settings{.model = source.value_or(ModelConfig{})};
    apply_overrides(overrides, settings);
    Overrides own = settings.model.own_settings;
    own.merge(settings.optimizer_settings);
    for (const auto& [name, value] : own) {
      const bool applies = declares(settings, name);
      used[name] |= applies;
      if (applies) continue;
      overrides.erase(name);
      combination.erase(name);
    }
    if (!seen.insert(combination).second) continue;
    std::vector<GridRun>& runs = grid.emplace_back();
    for (int64_t seed = settings.seed; seed < settings.seed + seeds; ++seed) {
      overrides["seed"] = std::to_string(seed);
      runs.push_back({folder_name(combination, seed), overrides});
    }
  }
  for (const auto& [name, applies] : used) {
    if (!applies)
      throw Error("--" + name + " is not a setting of any architecture, attention or optimizer in this sweep");
  }
  return grid;
}

}  // namespace flashgrad::gpt::detail
