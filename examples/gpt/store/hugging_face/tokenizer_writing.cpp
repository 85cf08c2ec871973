#include <set>

#include "../../data/bpe.h"
#include "../../data/token_encoder.h"
#include "../../util/json.h"
#include "internal.h"

namespace flashgrad::gpt::detail {
namespace {

/// Characters and bytes are each a BPE with no merges.
BpeVocabulary as_bpe(const Tokenizer& tokenizer) {
  if (const BpeVocabulary* bpe = tokenizer.bpe_vocabulary()) return *bpe;
  BpeVocabulary bpe;
  for (int64_t id = 0; id < tokenizer.size(); ++id) {
    const std::string& token = tokenizer.token(id);
    if (id == tokenizer.end_of_text()) {
      bpe.tokens.push_back(bpe.added.emplace_back(end_of_text_name));
    } else {
      bpe.tokens.push_back(tokenizer.kind() == Tokenizer::Kind::bytes ? spell_byte(token[0]) : token);
    }
  }
  // Since the vocabulary lacks this token, transformers raises at a new character instead of dropping it.
  if (tokenizer.kind() == Tokenizer::Kind::characters) bpe.unknown = "<a character outside the vocabulary>";
  return bpe;
}

Json byte_level(bool prefix_space, bool splits) {
  return {{"type", "ByteLevel"}, {"add_prefix_space", prefix_space}, {"use_regex", splits}, {"trim_offsets", true}};
}

Json pre_tokenizer(const BpeVocabulary& bpe) {
  if (bpe.splits.empty()) return byte_level(bpe.prefix_space, true);
  Json steps = Json::array();
  for (const std::string& rule : bpe.splits) {
    steps.push_back({{"type", "Split"}, {"pattern", {{"Regex", rule}}}, {"behavior", "Isolated"}, {"invert", false}});
  }
  steps.push_back(byte_level(false, false));
  return {{"type", "Sequence"}, {"pretokenizers", steps}};
}

/// Puts `first` before a text and `last` after it.
Json post_processor(const BpeVocabulary& bpe, std::optional<int64_t> first) {
  Json step = {{"type", "TemplateProcessing"}};
  const auto add = [&](std::optional<int64_t> id) {
    if (!id) return;
    const std::string& token = bpe.tokens[*id];
    step["single"].push_back({{"SpecialToken", {{"id", token}, {"type_id", 0}}}});
    step["special_tokens"][token] = {{"id", token}, {"ids", {*id}}, {"tokens", {token}}};
  };
  add(first);
  step["single"].push_back({{"Sequence", {{"id", "A"}, {"type_id", 0}}}});
  add(bpe.last);
  step["pair"] = step["single"];
  step["pair"].push_back({{"Sequence", {{"id", "B"}, {"type_id", 1}}}});
  return step;
}

Json tokenizer_json(const Tokenizer& tokenizer, const BpeVocabulary& bpe) {
  Json ids = Json::object();
  for (size_t id = 0; id < bpe.tokens.size(); ++id) {
    if (!bpe.tokens[id].empty()) ids[bpe.tokens[id]] = id;
  }
  Json added = Json::array();
  const bool has_two_passes = bpe.nfc || !bpe.added_first.empty();
  const std::set<std::string> found_first(bpe.added_first.begin(), bpe.added_first.end());
  for (const std::string& token : bpe.added) {
    if (!ids.contains(token)) continue;
    added.push_back({{"id", ids.at(token)},
                     {"content", token},
                     {"special", true},
                     {"normalized", has_two_passes && !found_first.contains(token)},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false}});
  }
  const bool is_characters = tokenizer.kind() == Tokenizer::Kind::characters;
  Json json = {{"version", "1.0"},
               {"added_tokens", added},
               {"pre_tokenizer", is_characters ? Json() : pre_tokenizer(bpe)},
               {"decoder", is_characters ? Json{{"type", "Fuse"}} : byte_level(false, true)},
               {"model", {{"type", "BPE"}, {"vocab", ids}, {"merges", bpe.merges}}}};
  if (bpe.whole_words) json["model"]["ignore_merges"] = true;
  if (!bpe.unknown.empty()) json["model"]["unk_token"] = bpe.unknown;
  if (bpe.fuses_unknown) json["model"]["fuse_unk"] = true;
  if (bpe.nfc) json["normalizer"] = {{"type", "NFC"}};
  if (tokenizer.start_of_text() || bpe.last) json["post_processor"] = post_processor(bpe, tokenizer.start_of_text());
  return json;
}

/// The files that the tokenizer came with. They change only if the model was trained with a start token of ours.
void write_kept_files(const Tokenizer& tokenizer, const BpeVocabulary& bpe, const std::filesystem::path& folder) {
  for (const auto& [name, content] : bpe.files) {
    // A checkpoint could name any path.
    if (std::ranges::count(tokenizer_file_names, name) == 0 && !is_additional_chat_template(name)) continue;
    create_directories((folder / name).parent_path());
    replace_file(folder / name, content);
  }
  if (tokenizer.start_of_text() == bpe.first) return;
  const auto kept = bpe.files.find("tokenizer.json");
  Json json = kept != bpe.files.end() ? parse_json(kept->second) : tokenizer_json(tokenizer, bpe);
  json["post_processor"] = post_processor(bpe, tokenizer.start_of_text());
  write_json(folder / "tokenizer.json", json);
}

}  // namespace

Json kept_config(const Tokenizer& tokenizer) {
  const BpeVocabulary* bpe = tokenizer.bpe_vocabulary();
  return bpe != nullptr && bpe->files.contains(config_file) ? parse_json(bpe->files.at(config_file)) : Json::object();
}

void write_tokenizer_files(const Tokenizer& tokenizer, int64_t context, const std::filesystem::path& folder) {
  const BpeVocabulary bpe = as_bpe(tokenizer);
  if (!bpe.files.empty()) return write_kept_files(tokenizer, bpe, folder);
  write_json(folder / "tokenizer.json", tokenizer_json(tokenizer, bpe));
  // GPT-2's own tokenizer class would add an end-of-text token that the model has no row for.
  Json config = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                 {"model_max_length", context},
                 {"model_input_names", {"input_ids", "attention_mask"}},
                 {"clean_up_tokenization_spaces", false}};
  if (const auto id = tokenizer.end_of_text()) config["bos_token"] = config["eos_token"] = bpe.tokens[*id];
  // To a model of characters or bytes, the end token's name is text like any other.
  if (tokenizer.end_of_text() && tokenizer.kind() != Tokenizer::Kind::bpe) config["split_special_tokens"] = true;
  write_json(folder / "tokenizer_config.json", config);
}

}  // namespace flashgrad::gpt::detail
