#include "hugging_face_files.h"

#include <flashgrad/tensor/atomic_file.h>
#include <fmt/format.h>

#include <fstream>

#include "../text/byte_pairs.h"
#include "../text/json.h"
#include "../text/token_encoder.h"
#include "errors.h"

namespace flashgrad::gpt::detail {

namespace fs = std::filesystem;

namespace {

const Json byte_level = {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", true}};

std::ifstream open_file(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream || is_directory(file)) throw Error(fmt::format("cannot read {}", file.string()));
  return stream;
}

void place_token(std::vector<std::string>& tokens, const std::string& token, const Json& id) {
  if (id.get<uint64_t>() >= tokens.size()) {
    throw Error(fmt::format("the tokenizer gives \"{}\" the id {}, but the model has only {} tokens", token, id.dump(),
                            tokens.size()));
  }
  tokens[id.get<uint64_t>()] = token;
}

std::vector<std::string> tokens_by_id(const Json& ids, int64_t size) {
  std::vector<std::string> tokens(size);
  for (const auto& [token, id] : ids.get_ref<const Json::object_t&>()) place_token(tokens, token, id);
  return tokens;
}

Tokenizer from_tokenizer_json(const Json& file, int64_t size) {
  const char* name = "tokenizer.json";
  const Json& model = file.at("model");
  check_like_gpt2(name, file, {{"normalizer", nullptr}});
  check_like_gpt2(
      name, model,
      {{"type", "BPE"}, {"continuing_subword_prefix", ""}, {"end_of_word_suffix", ""}, {"ignore_merges", false}});
  BpeVocabulary bpe{tokens_by_id(model.at("vocab"), size)};
  for (const Json& merge : model.at("merges")) {
    bpe.merges.push_back(merge.is_array() ? merge.at(0).get<std::string>() + " " + merge.at(1).get<std::string>()
                                          : merge.get<std::string>());
  }
  for (const Json& added : file.at("added_tokens")) {
    check_like_gpt2(name, added, {{"lstrip", false}, {"rstrip", false}, {"single_word", false}});
    place_token(bpe.tokens, bpe.added.emplace_back(added.at("content").get<std::string>()), added.at("id"));
  }

  const Json& splitting = file.at("pre_tokenizer");
  if (!splitting.is_null()) {
    check_like_gpt2(name, splitting, byte_level);
    return Tokenizer(std::move(bpe));
  }
  // This is how a model of characters is exported.
  if (!bpe.merges.empty()) throw Error("tokenizer.json has a BPE that is not byte-level");
  return Tokenizer::deserialize(Json{{"kind", "characters"}, {"tokens", bpe.tokens}}.dump());
}

Tokenizer from_vocab_and_merges(const fs::path& folder, int64_t size) {
  const Json ids = read_json(folder / "vocab.json");
  BpeVocabulary bpe{tokens_by_id(ids, size)};
  if (ids.contains("<|endoftext|>")) bpe.added.emplace_back("<|endoftext|>");
  if (const fs::path file = folder / "added_tokens.json"; exists(file)) {
    for (const auto& [token, id] : read_json(file).get<Json::object_t>()) {
      place_token(bpe.tokens, bpe.added.emplace_back(token), id);
    }
  }
  std::ifstream merges = open_file(folder / "merges.txt");
  for (std::string line; std::getline(merges, line);) {
    if (line.ends_with('\r')) line.pop_back();
    if (!line.empty() && !line.starts_with("#version")) bpe.merges.push_back(line);
  }
  return Tokenizer(std::move(bpe));
}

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
  return bpe;
}

}  // namespace

Json read_json(const fs::path& file) {
  std::ifstream in = open_file(file);
  try {
    return explaining(file.string() + " is refused: ", [&] { return parse_json(std::move(in)); });
  } catch (const Json::exception& error) {
    throw Error(fmt::format("{} is damaged: {:.200}", file.string(), error.what()));
  }
}

void write_json(const fs::path& file, const Json& json) {
  AtomicFile out(file);
  out.write(json.dump(2) + "\n");
  out.commit();
}

void check_like_gpt2(const char* file, const Json& actual, const Json& expected) {
  for (const auto& [key, value] : expected.get_ref<const Json::object_t&>()) {
    const auto found = actual.find(key);
    if (found == actual.end() || found->is_null() || *found == value) continue;
    throw Error(fmt::format("in {}, {} is {}, where GPT-2 has {}", file, key,
                            found->is_primitive() ? found->dump() : "set", value.dump()));
  }
}

Tokenizer read_hugging_face_tokenizer(const fs::path& folder, int64_t size) {
  if (exists(folder / "tokenizer.json")) return from_tokenizer_json(read_json(folder / "tokenizer.json"), size);
  if (exists(folder / "vocab.json")) return from_vocab_and_merges(folder, size);
  throw Error("it has no tokenizer.json, and no vocab.json with merges.txt");
}

void write_hugging_face_tokenizer(const Tokenizer& tokenizer, int64_t context, const fs::path& folder) {
  const BpeVocabulary bpe = as_bpe(tokenizer);
  Json ids = Json::object();
  for (size_t id = 0; id < bpe.tokens.size(); ++id) {
    if (!bpe.tokens[id].empty()) ids[bpe.tokens[id]] = id;
  }
  Json added = Json::array();
  for (const std::string& token : bpe.added) {
    added.push_back({{"id", ids.at(token)},
                     {"content", token},
                     {"special", true},
                     {"normalized", false},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false}});
  }
  Json bytes = byte_level;
  bytes["trim_offsets"] = true;
  const bool is_characters = tokenizer.kind() == Tokenizer::Kind::characters;
  write_json(folder / "tokenizer.json", {{"version", "1.0"},
                                         {"added_tokens", added},
                                         {"pre_tokenizer", is_characters ? Json() : bytes},
                                         {"decoder", is_characters ? Json{{"type", "Fuse"}} : bytes},
                                         {"model", {{"type", "BPE"}, {"vocab", ids}, {"merges", bpe.merges}}}});

  // GPT-2's own tokenizer class would add an end-of-text token that the model has no row for.
  Json config = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                 {"model_max_length", context},
                 {"model_input_names", {"input_ids", "attention_mask"}},
                 {"clean_up_tokenization_spaces", false}};
  if (const auto id = tokenizer.end_of_text()) config["bos_token"] = config["eos_token"] = tokenizer.token(*id);
  write_json(folder / "tokenizer_config.json", config);
}

}  // namespace flashgrad::gpt::detail
