#include "tokenizer.h"

#include <algorithm>
#include <set>

#include "../util/json.h"
#include "bpe.h"
#include "token_encoder.h"

namespace flashgrad::gpt {
namespace {

/// Such as name_or_path, tokenizer_file and cache_dir.
bool is_path_field(const std::string& key, const nlohmann::json& value) {
  const bool names_a_place = key.ends_with("_path") || key.ends_with("_file") || key.ends_with("_dir") ||
                             key == "files_loaded" || key == "init_inputs";
  return names_a_place &&
         (value.is_string() ? !value.get<std::string>().empty() : value.is_structured() && !value.empty());
}

/// Takes out the fields in which transformers notes where it found its files. A file that has none stays as it is.
void remove_paths(std::map<std::string, std::string>& files) {
  // In the other files, keys are tokens.
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json", "generation_config.json"}) {
    if (!files.contains(name) || !nlohmann::json::accept(files[name])) continue;
    nlohmann::json json = detail::parse_json(files[name]);
    auto* fields = json.get_ptr<nlohmann::json::object_t*>();
    const auto is_path = [](const auto& field) { return is_path_field(field.first, field.second); };
    if (fields != nullptr && std::erase_if(*fields, is_path) > 0) files[name] = json.dump(2) + "\n";
  }
}

using Json = nlohmann::json;
using detail::no_character;

std::u32string characters_of(const std::map<char32_t, int64_t>& counts) {
  std::u32string characters;
  for (const auto& [character, count] : counts) characters += character;
  return characters;
}

std::u32string characters_of(const std::vector<std::string>& tokens, int64_t end) {
  std::u32string characters;
  std::set<char32_t> seen;
  for (const std::string& token : tokens) {
    const std::u32string decoded =
        std::ssize(characters) == end ? std::u32string(1, no_character) : detail::from_utf8(token);
    if (decoded.size() != 1 || !seen.insert(decoded[0]).second)
      fail("the vocabulary is damaged: \"{}\" is repeated or is not one character", token);
    characters += decoded;
  }
  return characters;
}

/// With its name in a checkpoint.
template <class Vocabulary, class Visit>
void for_each_field(Vocabulary& bpe, Visit visit) {
  visit("tokens", bpe.tokens);
  visit("merges", bpe.merges);
  visit("added", bpe.added);
  visit("splits", bpe.splits);
  visit("prefix_space", bpe.prefix_space);
  visit("nfc", bpe.nfc);
  visit("whole_words", bpe.whole_words);
  visit("of_bytes", bpe.of_bytes);
  visit("first", bpe.first);
  visit("last", bpe.last);
  visit("ends", bpe.ends);
  visit("files", bpe.files);
  visit("added_first", bpe.added_first);
  visit("unknown", bpe.unknown);
  visit("fuses_unknown", bpe.fuses_unknown);
  visit("additions_start", bpe.additions_start);
}

std::string describe_character(char32_t character) {
  std::string number = fmt::format("U+{:04X}", uint32_t{character});
  if (character == '\n') return "a line end (" + number + ")";
  if (character == '\t') return "a tab (" + number + ")";
  if (character == 0xA0) return "a no-break space (" + number + ")";
  if (character >= 0x300 && character < 0x370) return "an accent stored apart from its letter (" + number + ")";
  // A control character would act on the terminal instead of showing.
  if (character < 0x20 || (character >= 0x7F && character < 0xA0)) return number;
  return fmt::format("'{}' ({})", detail::to_utf8({&character, 1}), number);
}

}  // namespace

Tokenizer::Tokenizer() {
  std::vector<std::string> tokens(256);
  for (int byte = 0; byte < 256; ++byte) tokens[byte] = static_cast<char>(byte);
  tokens_ = std::make_shared<const std::vector<std::string>>(std::move(tokens));
}

Tokenizer::Tokenizer(const Text& text)
    : Tokenizer(text.is_bytes() ? Tokenizer() : Tokenizer(characters_of(text.counts()))) {}

Tokenizer::Tokenizer(std::u32string characters) : kind_(Kind::characters) {
  if (std::ssize(characters) - std::ranges::count(characters, no_character) > max_characters)
    fail("the text has {} different characters, and the limit is {}. --encoding bytes reads any text",
         characters.size(), max_characters);
  std::vector<std::string> tokens;
  for (const char32_t character : characters) {
    if (character == no_character) end_ = std::ssize(tokens);
    tokens.push_back(character == no_character ? "" : detail::to_utf8({&character, 1}));
  }
  tokens_ = std::make_shared<const std::vector<std::string>>(std::move(tokens));
  characters_ = std::make_shared<const std::u32string>(std::move(characters));
}

Tokenizer::Tokenizer(BpeVocabulary vocabulary) : kind_(Kind::bpe) {
  remove_paths(vocabulary.files);
  bpe_ = std::make_shared<const detail::BpeEncoder>(std::move(vocabulary));
  tokens_ = {bpe_, &bpe_->tokens()};
  const std::vector<int64_t>& ends = bpe_->vocabulary().ends;
  end_ = ends.empty() ? bpe_->added_id(detail::end_of_text_name) : ends[0];
}

std::string Tokenizer::serialize() const {
  Json json = {{"kind", "bytes"}};
  if (kind_ == Kind::characters) json = {{"kind", "characters"}, {"tokens", *tokens_}};
  if (const BpeVocabulary* bpe = bpe_vocabulary()) {
    json = {{"kind", "bpe"}};
    for_each_field(*bpe, [&](const char* name, const auto& value) { detail::write_field(json, name, value); });
  }
  if (end_) json["end"] = *end_;
  if (is_for_items_) json["items"] = true;
  if (keeps_items_as_given()) json["items_as_given"] = true;
  return json.dump();
}

Tokenizer Tokenizer::deserialize(std::string_view json) try {
  const Json fields = detail::parse_json(json);
  const auto kind = fields.at("kind").get<std::string>();
  const auto end = fields.value("end", int64_t{-1});
  Tokenizer tokenizer;
  if (kind == "bpe") {
    BpeVocabulary bpe;
    for_each_field(bpe, [&](const char* name, auto& value) { detail::read_field(fields, name, value); });
    if (bpe.tokens.empty()) throw Error("the vocabulary is damaged: it has no tokens");
    tokenizer = Tokenizer(std::move(bpe));
  } else if (kind == "characters") {
    tokenizer = Tokenizer(characters_of(fields.at("tokens").get<std::vector<std::string>>(), end));
  } else if (kind != "bytes") {
    fail("the vocabulary is of the unknown kind \"{}\"", kind);
  }
  if (fields.contains("end")) {
    tokenizer = tokenizer.for_items(true).for_items(fields.value("items", false));
    tokenizer.items_as_given_ = fields.value("items_as_given", false);
    if (tokenizer.end_ != end) fail("the vocabulary is damaged: token {} cannot be its end", end);
  }
  return tokenizer;
} catch (const Json::exception& error) {
  fail("the vocabulary is damaged: {:.200}", error.what());
}

Tokenizer Tokenizer::extended(const Text& text) const {
  const auto missing = unseen(text);
  return missing.empty() ? *this : Tokenizer(*characters_ + characters_of(missing)).for_items(is_for_items_);
}

Tokenizer Tokenizer::for_items(bool items) const {
  Tokenizer result = *this;
  if (items && !end_) {
    if (kind_ == Kind::characters) {
      result = Tokenizer(*characters_ + no_character);
    } else if (kind_ == Kind::bpe) {
      BpeVocabulary bpe = *bpe_vocabulary();
      std::erase(bpe.added, detail::end_of_text_name);
      bpe.tokens.push_back(bpe.added.emplace_back(detail::end_of_text_name));
      bpe.files.clear();
      result = Tokenizer(std::move(bpe));
    } else {
      std::vector<std::string> tokens = *tokens_;
      tokens.emplace_back();
      result.tokens_ = std::make_shared<const std::vector<std::string>>(std::move(tokens));
      result.end_ = size();
    }
  }
  if (!is_for_items_) result.items_as_given_ = bpe_ && !bpe_->vocabulary().files.empty();
  result.is_for_items_ = items;
  return result;
}

int64_t Tokenizer::size() const { return std::ssize(*tokens_); }

const char* Tokenizer::unit() const {
  constexpr const char* units[] = {"character", "byte", "token"};
  return units[static_cast<int>(kind_)];
}

bool Tokenizer::reads_bytes() const { return kind_ == Kind::bytes || (bpe_ && bpe_->vocabulary().of_bytes); }

std::string Tokenizer::encoding_for(const std::string& requested) const {
  return reads_bytes() && parse_encoding(requested) == "auto" ? "bytes" : requested;
}

std::map<char32_t, int64_t> Tokenizer::unseen(const Text& text) const {
  if (text.is_bytes() && kind_ == Kind::characters)
    fail("--encoding bytes suits only a model that was trained on bytes; this one reads {}s", unit());
  if (kind_ != Kind::characters) return {};
  std::map<char32_t, int64_t> missing = text.counts();
  for (const char32_t character : *characters_) missing.erase(character);
  return missing;
}

Tensor Tokenizer::encode(const Text& text, const EncodeOptions& options) const {
  return detail::encode_parts(*this, text, {}, options).ids();
}

std::vector<int64_t> Tokenizer::encode(std::string_view text, const std::string& name) const {
  if (const size_t valid = detail::valid_utf8_prefix(text); valid < text.size() && !reads_bytes())
    fail("{} must be UTF-8, but byte 0x{:02X} at offset {} starts no character", name,
         static_cast<unsigned char>(text[valid]), valid);
  // The byte-order mark settles that this is UTF-8, even if it has zero bytes.
  const std::string mark = reads_bytes() ? "" : "\uFEFF";
  const Text decoded = Text::from_string(mark + std::string(text), name, encoding_for("auto"));
  if (const auto missing = unseen(decoded); !missing.empty()) throw Error(detail::unseen_message(decoded, missing));
  return encode(decoded).to_vector<int64_t>();
}

const std::string& Tokenizer::token(int64_t id) const {
  if (id < 0 || id >= size()) fail("token id {} is outside the vocabulary of {}", id, size());
  return (*tokens_)[id];
}

std::string Tokenizer::decode(std::span<const int64_t> ids) const {
  std::string text;
  for (const int64_t id : ids) text += token(id);
  return kind_ == Kind::bpe && !reads_bytes() ? detail::repair_utf8(text) : text;
}

bool Tokenizer::is_end(int64_t id) const {
  return id == end_ || (bpe_ && std::ranges::count(bpe_->vocabulary().ends, id) > 0);
}

std::optional<int64_t> Tokenizer::start_of_text() const {
  if (bpe_ && bpe_->vocabulary().first) return bpe_->vocabulary().first;
  return is_for_items_ && !items_as_given_ ? end_ : std::nullopt;
}

const BpeVocabulary* Tokenizer::bpe_vocabulary() const { return bpe_ ? &bpe_->vocabulary() : nullptr; }

std::string describe_characters(const std::map<char32_t, int64_t>& counts) {
  constexpr size_t max_named = 20;
  std::vector<std::pair<char32_t, int64_t>> sorted(counts.begin(), counts.end());
  std::stable_sort(sorted.begin(), sorted.end(), [](const auto& a, const auto& b) { return a.second > b.second; });
  std::string text;
  int64_t total = 0;
  for (size_t i = 0; i < sorted.size(); ++i) {
    const auto [character, count] = sorted[i];
    total += count;
    if (i >= max_named) continue;
    text += fmt::format("{}{} {}", i == 0 ? "" : ", ", describe_character(character),
                        count == 1 ? "once" : fmt::format("{} times", count));
  }
  if (sorted.size() > max_named) text += fmt::format(" and {} other characters", sorted.size() - max_named);
  return sorted.size() > 1 ? fmt::format("{} ({} in all)", text, total) : text;
}

}  // namespace flashgrad::gpt
