#include "added_tokens.h"

#include <set>

namespace flashgrad::gpt::detail {
namespace {

constexpr std::array usual_parts = {"bos_token", "eos_token", "unk_token", "sep_token",
                                    "pad_token", "cls_token", "mask_token"};
constexpr const char* extra_key = "extra_special_tokens";
constexpr const char* older_extra_key = "additional_special_tokens";
constexpr const char* by_id_key = "added_tokens_decoder";

/// Every token that the options give a part to play.
std::vector<Json> named_tokens(const Json& options) {
  std::vector<Json> tokens;
  for (const char* part : usual_parts) {
    if (!field_or(options, part, Json()).is_null()) tokens.push_back(options[part]);
  }
  tokens.insert(tokens.end(), options.at(extra_key).begin(), options.at(extra_key).end());
  return tokens;
}

/// The options' list of added tokens, or else those of the older files.
std::map<int64_t, Json> tokens_by_id(const std::filesystem::path& folder, const Json& file, const Json& options,
                                     const std::set<std::string>& named) {
  std::map<int64_t, Json> tokens;
  for (const auto& [id, token] : field_or(options, by_id_key, Json::object_t())) tokens[Json::parse(id)] = token;
  if (options.contains(by_id_key)) return tokens;
  for (const auto& [content, id] : read_optional_json(folder / "added_tokens.json").get<Json::object_t>())
    tokens[id] = {{"content", content}, {"special", named.contains(content)}};
  for (const Json& token : field_or(file, "added_tokens", Json::array())) tokens[token.at("id")] = token;
  return tokens;
}

}  // namespace

Json with_special_tokens(Json options, const std::filesystem::path& folder, TokenizerClass kind) {
  // Tokens with a part of their own, such as an image_token, add up. Of the plain lists, only one counts.
  nlohmann::ordered_map<std::string, Json> own_parts;
  const auto take_own_parts = [&] {
    if (!field_or(options, extra_key, Json()).is_object()) return;
    for (const auto& [part, token] : options[extra_key].items()) own_parts[part] = token;
    options.erase(extra_key);
  };
  for (const auto& [key, value] : options.items()) {
    const bool is_token = value.is_string() || value.contains("__type");
    if (is_token && key.ends_with("_token") && std::ranges::count(usual_parts, key) == 0) own_parts[key] = value;
  }
  if (options.contains(older_extra_key) && field_or(options, extra_key, Json()).empty()) {
    options[extra_key] = options[older_extra_key];
    options.erase(older_extra_key);
  }
  take_own_parts();
  Json earlier_list;
  if (!options.contains(by_id_key)) {
    const Json map = read_optional_json(folder / "special_tokens_map.json");
    if (field_or(map, extra_key, Json()).is_array()) earlier_list = field_or(options, extra_key, Json());
    options.update(map);
    take_own_parts();
  }
  const Json list = field_or(options, options.contains(extra_key) ? extra_key : older_extra_key, Json());
  Json extra = Json::array();
  for (const auto& [part, token] : own_parts) extra.push_back(token);
  for (const Json& tokens : {earlier_list, list}) std::copy(tokens.begin(), tokens.end(), std::back_inserter(extra));
  options[extra_key] = extra;

  if (kind == TokenizerClass::generic) return options;
  for (const char* part : {kind == TokenizerClass::gpt2 ? "bos_token" : "pad_token", "eos_token", "unk_token"})
    options.emplace(part, "<|endoftext|>");
  return options;
}

std::vector<AddedToken> added_tokens(const std::filesystem::path& folder, const Json& file, const Json& options,
                                     TokenizerClass kind) {
  std::set<std::string> named;
  for (const Json& token : named_tokens(options)) named.insert(content_of(token));

  std::vector<std::string> order;
  std::map<std::string, Json> latest;
  const auto add = [&](const Json& token) {
    if (latest.insert_or_assign(content_of(token), token).second) order.push_back(content_of(token));
  };
  if (kind == TokenizerClass::generic) std::ranges::for_each(field_or(file, "added_tokens", Json::array()), add);
  for (const auto& [id, token] : tokens_by_id(folder, file, options, named)) add(token);
  for (const Json& token : named_tokens(options)) {
    Json special = token.is_object() && kind != TokenizerClass::qwen2 ? token : Json{{"content", content_of(token)}};
    special["special"] = true;
    // Qwen's class adds each of them anew.
    if (kind == TokenizerClass::qwen2 || !latest.contains(content_of(token))) add(special);
  }

  std::vector<AddedToken> tokens;
  for (const std::string& content : order) {
    const Json& token = latest[content];
    require_fields("an added token", token, {{"lstrip", false}, {"rstrip", false}, {"single_word", false}});
    const bool special = field_or(token, "special", false);
    if (!content.empty()) tokens.push_back({content, special, field_or(token, "normalized", !special)});
  }
  return tokens;
}

}  // namespace flashgrad::gpt::detail
