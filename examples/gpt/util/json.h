// Helpers for reading and writing JSON files.
#pragma once

#include <flashgrad/tensor/json_limits.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "strings.h"

namespace flashgrad::gpt::detail {

/// For JSON from a file. Throws Error past the limits, and the parser's exception for what is not JSON.
inline nlohmann::json parse_json(std::string_view text) {
  flashgrad::detail::check_json_limits(text);
  return nlohmann::json::parse(text);
}

inline std::string read_text_file(const std::filesystem::path& file) {
  const std::ifstream stream(file, std::ios::binary);
  if (!stream || is_directory(file)) throw Error("cannot read " + file.string());
  return (std::ostringstream() << stream.rdbuf()).str();
}

/// Does nothing if the object lacks the key, or has null there.
template <class T>
void read_field(const nlohmann::json& json, const char* key, T& value) {
  const auto found = json.find(key);
  if (found == json.end() || found->is_null()) return;
  if constexpr (requires { value.has_value(); }) {
    found->get_to(value.emplace());
  } else {
    found->get_to(value);
  }
}

/// Leaves out what is empty, or 0.
template <class Json, class T>
void write_field(Json& json, const char* key, const T& value) {
  if (value == T()) return;
  if constexpr (requires { value.has_value(); }) {
    json[key] = *value;
  } else {
    json[key] = value;
  }
}

/// A string, or an array of bytes if the path is not valid UTF-8.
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

/// With its line end, and in ASCII, so that it is the same on a terminal. U+FFFD stands for what is not UTF-8.
inline std::string json_line(const nlohmann::ordered_json& json) {
  return json.dump(-1, ' ', true, nlohmann::ordered_json::error_handler_t::replace) + '\n';
}

}  // namespace flashgrad::gpt::detail
