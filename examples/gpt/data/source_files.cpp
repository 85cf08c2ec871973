#include "source_files.h"

#include "../util/json.h"

namespace flashgrad::gpt::detail {
namespace {

/// Such as name_or_path, tokenizer_file and cache_dir.
bool is_path_field(const std::string& key, const nlohmann::json& value) {
  const bool names_a_place = key.ends_with("_path") || key.ends_with("_file") || key.ends_with("_dir") ||
                             key == "files_loaded" || key == "init_inputs";
  return names_a_place &&
         (value.is_string() ? !value.get<std::string>().empty() : value.is_structured() && !value.empty());
}

}  // namespace

void remove_paths(std::map<std::string, std::string>& files) {
  // In the other files, keys are tokens.
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json", "generation_config.json"}) {
    if (!files.contains(name) || !nlohmann::json::accept(files[name])) continue;
    nlohmann::json json = parse_json(files[name]);
    auto* fields = json.get_ptr<nlohmann::json::object_t*>();
    const auto is_path = [](const auto& field) { return is_path_field(field.first, field.second); };
    if (fields != nullptr && std::erase_if(*fields, is_path) > 0) files[name] = json.dump(2) + "\n";
  }
}

}  // namespace flashgrad::gpt::detail
