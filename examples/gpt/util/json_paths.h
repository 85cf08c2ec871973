// File names in JSON, which holds only UTF-8, though a name may be any bytes.
#pragma once

#include <nlohmann/json.hpp>

#include "utf8.h"

namespace flashgrad::gpt::detail {

/// A string, or else the bytes as numbers.
inline nlohmann::json path_to_json(const std::string& path) {
  if (repair_utf8(path) == path) return path;
  return std::vector<unsigned char>(path.begin(), path.end());
}

inline std::string path_from_json(const nlohmann::json& json) {
  if (!json.is_array()) return json.get<std::string>();
  const auto bytes = json.get<std::vector<unsigned char>>();
  return {bytes.begin(), bytes.end()};
}

inline nlohmann::json paths_to_json(const std::vector<std::string>& paths) {
  nlohmann::json json = nlohmann::json::array();
  for (const std::string& path : paths) json.push_back(path_to_json(path));
  return json;
}

inline std::vector<std::string> paths_from_json(const nlohmann::json& json) {
  std::vector<std::string> paths;
  for (const nlohmann::json& path : json.get_ref<const nlohmann::json::array_t&>())
    paths.push_back(path_from_json(path));
  return paths;
}

}  // namespace flashgrad::gpt::detail
