// A tokenizer as transformers 5 reads it from a folder. Up to four files decide which tokens it finds whole.

#include <set>
#include <sstream>
#include <unordered_map>
#include <utility>

#include "../../data/bpe.h"
#include "internal.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* main_file = "tokenizer.json";
constexpr const char* options_file = "tokenizer_config.json";
constexpr const char* qwen_words = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                   R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

/// A class of transformers' own takes only the tokens, the merges and the post-processor from tokenizer.json.
enum class TokenizerClass : unsigned char { generic, gpt2, qwen2 };

struct AddedToken {
  std::string content;
  bool special = true;
  bool normalized = false;  ///< it is looked for after normalising, in what the others leave
};

/// Files name a token by its text, alone or in an object.
std::string content_of(const Json& token) { return token.is_object() ? token.at("content") : token; }

constexpr std::array standard_roles = {"bos_token", "eos_token", "unk_token", "sep_token",
                                       "pad_token", "cls_token", "mask_token"};
constexpr const char* extra_key = "extra_special_tokens";
constexpr const char* older_extra_key = "additional_special_tokens";
constexpr const char* by_id_key = "added_tokens_decoder";

/// Every token that the options give a role.
std::vector<Json> named_tokens(const Json& options) {
  std::vector<Json> tokens;
  for (const char* role : standard_roles) {
    if (!field_or(options, role, Json()).is_null()) tokens.push_back(options[role]);
  }
  tokens.insert(tokens.end(), options.at(extra_key).begin(), options.at(extra_key).end());
  return tokens;
}

/// The options' list of added tokens, or else those of the older files.
std::map<int64_t, Json> tokens_by_id(const fs::path& folder, const Json& file, const Json& options,
                                     const std::set<std::string>& named) {
  std::map<int64_t, Json> tokens;
  for (const auto& [id, token] : field_or(options, by_id_key, Json::object_t())) tokens[Json::parse(id)] = token;
  if (options.contains(by_id_key)) return tokens;
  for (const auto& [content, id] : read_optional_json(folder / "added_tokens.json").get<Json::object_t>())
    tokens[id] = {{"content", content}, {"special", named.contains(content)}};
  for (const Json& token : field_or(file, "added_tokens", Json::array())) tokens[token.at("id")] = token;
  return tokens;
}

/// tokenizer_config.json's `options`, completed by special_tokens_map.json and the class's defaults. The special tokens
/// that have none of the standard roles are all listed under "extra_special_tokens".
Json with_special_tokens(Json options, const fs::path& folder, TokenizerClass kind) {
  // Tokens with a role of their own, such as an image_token, add up. Of the plain lists, only one counts.
  nlohmann::ordered_map<std::string, Json> custom_roles;
  const auto take_custom_roles = [&] {
    if (!field_or(options, extra_key, Json()).is_object()) return;
    for (const auto& [role, token] : options[extra_key].items()) custom_roles[role] = token;
    options.erase(extra_key);
  };
  for (const auto& [key, value] : options.items()) {
    const bool is_token = value.is_string() || value.contains("__type");
    if (is_token && key.ends_with("_token") && std::ranges::count(standard_roles, key) == 0) custom_roles[key] = value;
  }
  if (options.contains(older_extra_key) && field_or(options, extra_key, Json()).empty()) {
    options[extra_key] = options[older_extra_key];
    options.erase(older_extra_key);
  }
  take_custom_roles();
  Json earlier_list;
  if (!options.contains(by_id_key)) {
    const Json map = read_optional_json(folder / "special_tokens_map.json");
    if (field_or(map, extra_key, Json()).is_array()) earlier_list = field_or(options, extra_key, Json());
    options.update(map);
    take_custom_roles();
  }
  const Json list = field_or(options, options.contains(extra_key) ? extra_key : older_extra_key, Json());
  Json extra = Json::array();
  for (const auto& [role, token] : custom_roles) extra.push_back(token);
  for (const Json& tokens : {earlier_list, list}) std::copy(tokens.begin(), tokens.end(), std::back_inserter(extra));
  options[extra_key] = extra;

  if (kind == TokenizerClass::generic) return options;
  for (const char* role : {kind == TokenizerClass::gpt2 ? "bos_token" : "pad_token", "eos_token", "unk_token"})
    options.emplace(role, "<|endoftext|>");
  return options;
}

/// In the order in which they get their ids. `file` is tokenizer.json.
std::vector<AddedToken> added_tokens(const fs::path& folder, const Json& file, const Json& options,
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

/// The steps of a normalizer, a pre-tokenizer or a post-processor, which may be one, none or a sequence.
std::vector<Json> steps_of(const Json& stage, const char* list) {
  if (stage.is_null()) return {};
  if (stage.at("type") != "Sequence") return {stage};
  std::vector<Json> steps;
  for (const Json& member : stage.at(list)) std::ranges::move(steps_of(member, list), std::back_inserter(steps));
  return steps;
}

Error unknown_step(const char* stage, const Json& step) {
  return Error(
      fmt::format("in {}, the {} has {:.200}, which flashgrad lacks", main_file, stage, step.dump(-1, ' ', true)));
}

class TokenizerReader {
 public:
  TokenizerReader(fs::path folder, const Json& config, int64_t size)
      : folder_(std::move(folder)),
        config_(config),
        file_(read_optional_json(folder_ / main_file)),
        options_(read_optional_json(folder_ / options_file)) {
    bpe_.tokens.resize(size);
  }

  Tokenizer read() {
    require_fields(options_file, options_, {{"fast_tokenizer_files", nullptr}});
    read_vocabulary();
    const std::string type = config_.value("model_type", "gpt2");
    const std::string by_type = type == "gpt2" ? "GPT2Tokenizer" : type.starts_with("qwen") ? "Qwen2Tokenizer" : "";
    const std::string name = type == "qwen2"
                                 ? by_type
                                 : field_or(options_, "tokenizer_class", field_or(config_, "tokenizer_class", by_type));
    const TokenizerClass kind = name.starts_with("GPT2Tokenizer")    ? TokenizerClass::gpt2
                                : name.starts_with("Qwen2Tokenizer") ? TokenizerClass::qwen2
                                                                     : TokenizerClass::generic;
    options_ = with_special_tokens(std::move(options_), folder_, kind);
    const std::vector<AddedToken> added = added_tokens(folder_, file_, options_, kind);
    give_ids(added);
    if (kind == TokenizerClass::qwen2) {
      require_fields(options_file, options_, {{"add_prefix_space", false}});
      bpe_.nfc = true;
      bpe_.splits = {qwen_words};
    } else if (kind == TokenizerClass::gpt2) {
      bpe_.prefix_space = field_or(options_, "add_prefix_space", false);
    } else {
      check_is_generic(name);
      if (field_or(file_, "pre_tokenizer", Json()).is_null() && bpe_.merges.empty()) return characters();
      read_rules();
    }
    find_whole(added);
    read_template();
    read_ends();
    keep_files();
    return Tokenizer(std::move(bpe_));
  }

 private:
  void read_vocabulary() {
    if (file_.empty()) {
      if (!exists(folder_ / "vocab.json")) throw Error("it has no tokenizer.json, and no vocab.json with merges.txt");
      read_json(folder_ / "vocab.json").get_to(ids_);
      std::istringstream merges(read_text_file(folder_ / "merges.txt"));
      for (std::string line; std::getline(merges, line);) {
        if (line.ends_with('\r')) line.pop_back();
        if (!line.empty() && !line.starts_with("#version")) bpe_.merges.push_back(line);
      }
      return;
    }
    const Json& model = file_.at("model");
    require_fields(
        main_file, model,
        {{"type", "BPE"}, {"continuing_subword_prefix", ""}, {"end_of_word_suffix", ""}, {"byte_fallback", false}});
    model.at("vocab").get_to(ids_);
    for (const Json& merge : model.at("merges")) {
      bpe_.merges.push_back(merge.is_array() ? merge.at(0).get<std::string>() + " " + merge.at(1).get<std::string>()
                                             : merge.get<std::string>());
    }
  }

  /// Whatever ids the files note, new tokens follow the vocabulary. Only an added token may lie beyond the model's
  /// rows.
  void give_ids(const std::vector<AddedToken>& added) {
    for (const auto& [token, id] : ids_)
      bpe_.additions_start = std::max<uint64_t>(bpe_.additions_start.value_or(0), id + 1);
    uint64_t next = ids_.size();
    for (const AddedToken& token : added) {
      const uint64_t id = ids_.emplace(token.content, next).first->second;
      next = std::max(next, id + 1);
      if (id >= bpe_.tokens.size()) ids_.erase(token.content);
    }
    for (const auto& [token, id] : ids_) {
      if (id >= bpe_.tokens.size())
        fail("the tokenizer gives \"{}\" the id {}, but the model has only {} tokens", token, id, bpe_.tokens.size());
      if (const std::string other = std::exchange(bpe_.tokens[id], token); !other.empty())
        fail(R"(the tokenizer gives both "{}" and "{}" the id {})", other, token, id);
    }
  }

  void find_whole(const std::vector<AddedToken>& added) {
    const bool finds_special = !field_or(options_, "split_special_tokens", false);
    for (const AddedToken& token : added) {
      if (token.special && !finds_special) continue;
      bpe_.added.push_back(token.content);
      if (!token.normalized) {
        bpe_.added_first.push_back(token.content);
      } else if (bpe_.nfc && changes_under_nfc(token.content)) {
        fail("the added token \"{}\" is normalized but not in NFC, which flashgrad lacks", token.content);
      }
    }
  }

  std::optional<int64_t> id_of(const Json& token) const {
    const auto found = token.is_null() ? ids_.end() : ids_.find(content_of(token));
    return found != ids_.end() ? std::optional<int64_t>(found->second) : std::nullopt;
  }

  void check_is_generic(const std::string& name) const {
    const bool is_generic = name.empty() || name.starts_with("PreTrainedTokenizer") || name == "TokenizersBackend" ||
                            name.starts_with("LlamaTokenizer");
    if (!is_generic) fail("in {}, tokenizer_class is \"{}\", which flashgrad lacks", options_file, name);
    if (file_.empty())
      fail("it has no {}, and {} names no tokenizer_class for its vocab.json", main_file, options_file);
  }

  /// This is how a model of characters is exported.
  Tokenizer characters() {
    require_fields(main_file, file_, {{"normalizer", nullptr}});
    Json stored = {{"kind", "characters"}};
    if (const std::optional<int64_t> end = id_of(field_or(options_, "eos_token", Json()))) stored["end"] = *end;
    stored["tokens"] = bpe_.tokens;
    return Tokenizer::deserialize(stored.dump());
  }

  void read_rules() {
    const Json& model = file_.at("model");
    require_fields(main_file, model, {{"dropout", 0}});
    bpe_.unknown = field_or<std::string>(model, "unk_token", "");
    bpe_.fuses_unknown = field_or(model, "fuse_unk", false);
    bpe_.whole_words = field_or(model, "ignore_merges", false);
    for (const Json& step : steps_of(field_or(file_, "normalizer", Json()), "normalizers")) {
      if (step.at("type") != "NFC") throw unknown_step("normalizer", step);
      bpe_.nfc = true;
    }
    const std::vector<Json> steps = steps_of(field_or(file_, "pre_tokenizer", Json()), "pretokenizers");
    if (steps.empty() || steps.back().at("type") != "ByteLevel")
      fail("in {}, the pre_tokenizer does not end with ByteLevel, and flashgrad has only byte-level BPEs", main_file);
    for (const Json& step : std::span(steps).first(steps.size() - 1)) {
      const bool isolates =
          step.at("type") == "Split" && step.at("behavior") == "Isolated" && !field_or(step, "invert", false);
      if (isolates && step.at("pattern").contains("Regex")) {
        bpe_.splits.push_back(portable_pattern(step["pattern"]["Regex"]));
      } else if (step.at("type") == "Digits") {
        bpe_.splits.emplace_back(field_or(step, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
      } else {
        throw unknown_step("pre_tokenizer", step);
      }
    }
    if (steps.size() > 1) require_fields(main_file, steps.back(), {{"add_prefix_space", false}});
    bpe_.prefix_space = field_or(steps.back(), "add_prefix_space", true);
    if (field_or(steps.back(), "use_regex", true)) bpe_.splits.emplace_back(gpt2_words);
    if (bpe_.splits.empty()) bpe_.splits = {R"([\x{0}-\x{10FFFF}]+)"};
  }

  /// The tokens that go before and after a text.
  void read_template() {
    if (file_.empty() && field_or(options_, "add_bos_token", false)) bpe_.first = id_of(options_["bos_token"]);
    if (file_.empty() && field_or(options_, "add_eos_token", false)) bpe_.last = id_of(options_["eos_token"]);
    for (const Json& step : steps_of(field_or(file_, "post_processor", Json()), "processors")) {
      if (step.at("type") == "ByteLevel") continue;
      if (step.at("type") != "TemplateProcessing") throw unknown_step("post_processor", step);
      std::optional<int64_t>* slot = &bpe_.first;
      for (const Json& piece : step.at("single")) {
        if (piece.contains("Sequence")) {
          slot = &bpe_.last;
          continue;
        }
        const Json& ids = step.at("special_tokens").at(piece.at("SpecialToken").at("id").get<std::string>()).at("ids");
        if (ids.size() != 1 || slot->has_value()) throw unknown_step("post_processor", step.at("single"));
        *slot = ids[0].get<int64_t>();
      }
    }
  }

  /// Generation stops where generation_config.json says. Of several such tokens, the tokenizer's own ends an item.
  void read_ends() {
    const Json given = field_or(read_optional_json(folder_ / "generation_config.json"), "eos_token_id",
                                field_or(config_, "eos_token_id", Json()));
    const std::optional<int64_t> own = id_of(field_or(options_, "eos_token", Json()));
    for (const Json& id : given) {
      if (id.get<uint64_t>() < bpe_.tokens.size())
        bpe_.ends.insert(id.get<int64_t>() == own ? bpe_.ends.begin() : bpe_.ends.end(), id.get<int64_t>());
    }
    if (bpe_.ends.empty() && own) bpe_.ends = {*own};
  }

  void keep_files() {
    std::vector<std::string> names(tokenizer_file_names.begin(), tokenizer_file_names.end());
    std::error_code no_folder;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder_ / chat_templates_folder, no_folder)) {
      const fs::path name = chat_templates_folder / entry.path().filename();
      if (is_additional_chat_template(name)) names.push_back(name);
    }
    for (const std::string& name : names) {
      if (!exists(folder_ / name)) continue;
      const std::string& content = bpe_.files[name] = read_text_file(folder_ / name);
      if (valid_utf8_prefix(content) < content.size()) throw Error(name + " is not UTF-8");
    }
    Json kept = Json::object();
    for (const char* key :
         {"model_type", "tokenizer_class", "bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings"}) {
      if (config_.contains(key)) kept[key] = config_[key];
    }
    bpe_.files[config_file] = kept.dump();
  }

  fs::path folder_;
  const Json& config_;
  Json file_;  ///< empty if there is only vocab.json
  Json options_;
  BpeVocabulary bpe_;
  std::unordered_map<std::string, uint64_t> ids_;
};

}  // namespace

bool is_additional_chat_template(const fs::path& name) {
  return name.parent_path() == chat_templates_folder && name.extension() == ".jinja" &&
         repair_utf8(name.native()) == name.native();
}

Tokenizer read_tokenizer_files(const fs::path& folder, const Json& config, int64_t size) {
  return TokenizerReader(folder, config, size).read();
}

}  // namespace flashgrad::gpt::detail
