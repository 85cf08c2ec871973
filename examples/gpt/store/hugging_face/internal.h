// What the files of this folder share.
#pragma once

#include <flashgrad/tensor/state_dict.h>

#include <functional>

#include "../../data/tokenizer.h"
#include "../../model/model_config.h"
#include "../../util/json.h"
#include "../files.h"

namespace flashgrad::gpt::detail {

using Json = nlohmann::json;

inline constexpr const char* config_file = "config.json";
inline constexpr const char* weights_file = "model.safetensors";
inline constexpr const char* adapter_file = "adapter_config.json";
inline constexpr const char* adapter_weights_file = "adapter_model.safetensors";

// folder.cpp

/// `write` fills an empty folder, whose files then take the place of all those of the model in `folder`. Files that
/// are no part of a model stay.
void replace_model(const std::filesystem::path& folder, bool overwrite,
                   const std::function<void(const std::filesystem::path&)>& write);

/// Throws for a name such as x.gguf, which suggests a single file in another format.
void check_names_a_folder(const std::filesystem::path& folder);

Json read_json(const std::filesystem::path& file);
/// An empty object if there is no such file.
Json read_optional_json(const std::filesystem::path& file);
inline void write_json(const std::filesystem::path& file, const Json& json) { replace_file(file, json.dump(2) + "\n"); }

/// The field, or `otherwise` if it is missing or null.
template <class T>
T field_or(const Json& json, const std::string& key, T otherwise) {
  const auto found = json.find(key);
  return found == json.end() || found->is_null() ? otherwise : found->get<T>();
}

/// Throws, naming the file and the field, unless each field of `expected` is missing from `actual`, null, or the same.
void require_fields(const char* file, const Json& actual, const Json& expected);

// config.cpp

/// A field that is left out has transformers' default.
ModelConfig config_from_json(const Json& json);

/// An equivalent configuration that a transformers architecture can express, and its config.json without the token ids.
/// `original` is what was kept of the model's original config.json. Throws, naming what cannot be expressed.
std::pair<ModelConfig, Json> config_for_export(ModelConfig config, const Json& original);

// weights.cpp

/// model.safetensors, or else the shards that its index names.
std::vector<std::filesystem::path> weight_files(const std::filesystem::path& folder);
/// Under our names and in their stored dtypes. They are read one at a time, so none is held twice for long.
StateDict read_weights(const std::vector<std::filesystem::path>& files, const ModelConfig& config);

/// In float32, for the `exported` configuration of a model that has `own`.
StateDict weights_for_export(const StateDict& weights, const ModelConfig& own, const ModelConfig& exported);
/// The same for the LoRA factors alone, under PEFT's names. A fused matrix, such as qkv, gives each part a copy of its
/// `A`.
StateDict factors_for_export(const StateDict& weights, const ModelConfig& own, const ModelConfig& exported);
/// transformers' name for the first of `base`'s weights that is not also among `weights`, if there is one.
std::optional<std::string> first_other_weight(const StateDict& weights, const StateDict& base, const ModelConfig& own,
                                              const ModelConfig& exported);

// tokenizer_reading.cpp, tokenizer_writing.cpp and patterns.cpp

/// Those that a tokenizer keeps and `export` writes back.
inline constexpr std::array tokenizer_file_names = {
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",     "vocab.json",
    "merges.txt",     "chat_template.jinja",   "chat_template.json",      "generation_config.json"};
/// The same holds for each NAME.jinja in this folder.
inline constexpr const char* chat_templates_folder = "additional_chat_templates";
/// Whether this path in a model's folder is such a template's.
bool is_additional_chat_template(const std::filesystem::path& name);

/// `config` is the folder's config.json. Ids that the files leave out, up to `size`, become tokens with no text.
Tokenizer read_tokenizer_files(const std::filesystem::path& folder, const Json& config, int64_t size);

/// The fields of the config.json that the tokenizer came with which say how it is used; empty if it is our own.
Json kept_config(const Tokenizer& tokenizer);
void write_tokenizer_files(const Tokenizer& tokenizer, int64_t context, const std::filesystem::path& folder);

/// Rewrites an Oniguruma pattern so that PCRE2 finds the same words. Throws, naming any construct that cannot be
/// rewritten.
std::string portable_pattern(const std::string& pattern);

}  // namespace flashgrad::gpt::detail
