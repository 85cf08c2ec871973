// Which tokens transformers finds whole in a text. Up to four files have a say in that.
#pragma once

#include "files.h"

namespace flashgrad::gpt::detail {

/// A class of transformers' own takes only the tokens, the merges and the post-processor from tokenizer.json.
enum class TokenizerClass : unsigned char { generic, gpt2, qwen2 };

struct AddedToken {
  std::string content;
  bool special = true;
  bool normalized = false;  ///< it is looked for after normalising, in what the others leave
};

/// Files name a token by its text, alone or in an object.
inline std::string content_of(const Json& token) { return token.is_object() ? token.at("content") : token; }

/// tokenizer_config.json's `options`, completed by special_tokens_map.json and the class's defaults. The special tokens
/// that play none of the usual parts are all listed under "extra_special_tokens".
Json with_special_tokens(Json options, const std::filesystem::path& folder, TokenizerClass kind);

/// In the order in which they get their ids. `file` is tokenizer.json, and `options` what the function above gives.
std::vector<AddedToken> added_tokens(const std::filesystem::path& folder, const Json& file, const Json& options,
                                     TokenizerClass kind);

}  // namespace flashgrad::gpt::detail
