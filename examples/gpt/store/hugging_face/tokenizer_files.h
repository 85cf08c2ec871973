// A tokenizer as transformers 5 reads it from a folder, and the files that it would read ours from.
#pragma once

#include "../../data/tokenizer.h"
#include "files.h"

namespace flashgrad::gpt::detail {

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

}  // namespace flashgrad::gpt::detail
