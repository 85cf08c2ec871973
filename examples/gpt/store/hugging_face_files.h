// The JSON files of a Hugging Face model.
#pragma once

#include <nlohmann/json.hpp>

#include "../tokenizer.h"

namespace flashgrad::gpt::detail {

using Json = nlohmann::json;

Json read_json(const std::filesystem::path& file);
void write_json(const std::filesystem::path& file, const Json& json);

/// Throws, naming the file, unless each field of `expected` is missing from `actual`, null, or the same.
void check_like_gpt2(const char* file, const Json& actual, const Json& expected);

/// Ids that the files leave out, up to `size`, become tokens with no text.
Tokenizer read_hugging_face_tokenizer(const std::filesystem::path& folder, int64_t size);
void write_hugging_face_tokenizer(const Tokenizer& tokenizer, int64_t context, const std::filesystem::path& folder);

}  // namespace flashgrad::gpt::detail
