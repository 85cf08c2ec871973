// The JSON files of a Hugging Face folder.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

namespace flashgrad::gpt::detail {

using Json = nlohmann::json;

inline constexpr const char* config_file = "config.json";
inline constexpr const char* adapter_file = "adapter_config.json";

std::string read_text_file(const std::filesystem::path& file);
void write_text_file(const std::filesystem::path& file, const std::string& content);
Json read_json(const std::filesystem::path& file);
/// An empty object if there is no such file.
Json read_optional_json(const std::filesystem::path& file);
inline void write_json(const std::filesystem::path& file, const Json& json) {
  write_text_file(file, json.dump(2) + "\n");
}

/// The field, or `otherwise` if it is missing or null.
template <class T>
T field_or(const Json& json, const std::string& key, T otherwise) {
  const auto found = json.find(key);
  return found == json.end() || found->is_null() ? otherwise : found->get<T>();
}

/// Throws, naming the file and the field, unless each field of `expected` is missing from `actual`, null, or the same.
void require_fields(const char* file, const Json& actual, const Json& expected);

}  // namespace flashgrad::gpt::detail
