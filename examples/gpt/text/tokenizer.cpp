#include "../tokenizer.h"

#include <flashgrad/ops/creation.h>
#include <flashgrad/ops/views.h>
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "byte_pairs.h"
#include "json.h"
#include "utf8.h"

namespace flashgrad::gpt {

namespace {

using Json = nlohmann::json;
using IdSink = std::function<void(std::span<const int32_t>)>;

std::u32string characters_of(const std::map<char32_t, int64_t>& counts) {
  std::u32string characters;
  for (const auto& [character, count] : counts) characters += character;
  return characters;
}

int64_t utf8_bytes(const Text& text) {
  int64_t bytes = 0;
  for (const auto& [character, count] : text.counts()) bytes += count * std::ssize(detail::to_utf8({&character, 1}));
  return bytes;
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

/// Collects at most `capacity` ids. Memory that stays unwritten is never taken from the system.
template <class Id>
Tensor collect(DType dtype, int64_t capacity, const std::function<void(const IdSink&)>& produce) {
  const Tensor tensor = empty({capacity}, {.dtype = dtype});
  const std::span<Id> room = tensor.span<Id>();
  size_t size = 0;
  produce([&](std::span<const int32_t> ids) {
    if (ids.size() > room.size() - size) throw Error("the text changed while it was being read");
    std::transform(ids.begin(), ids.end(), room.data() + size, [](int32_t id) { return static_cast<Id>(id); });
    size += ids.size();
  });
  return size == room.size() ? tensor : narrow(tensor, 0, 0, static_cast<int64_t>(size));
}

void encode_bytes(const Text& text, const IdSink& emit) {
  std::vector<int32_t> ids;
  text.for_each_piece([&](std::u32string_view piece) {
    if (text.is_bytes()) {
      ids.assign(piece.begin(), piece.end());
    } else {
      ids.clear();
      for (const unsigned char byte : detail::to_utf8(piece)) ids.push_back(byte);
    }
    emit(ids);
  });
}

void encode_characters(const Text& text, const std::u32string& vocabulary, int32_t unseen_id, const IdSink& emit) {
  // The table's last entry serves every character beyond it.
  const char32_t beyond = vocabulary.empty() ? 0 : *std::max_element(vocabulary.begin(), vocabulary.end()) + 1;
  std::vector<int32_t> table(size_t{beyond} + 1, unseen_id);
  for (size_t id = 0; id < vocabulary.size(); ++id) table[vocabulary[id]] = static_cast<int32_t>(id);
  std::vector<int32_t> ids;
  text.for_each_piece([&](std::u32string_view piece) {
    ids.resize(piece.size());
    std::transform(piece.begin(), piece.end(), ids.begin(), [&](char32_t c) { return table[std::min(c, beyond)]; });
    emit(ids);
  });
}

int32_t replacement_id(const std::u32string& vocabulary, const std::string& replacement) {
  const std::u32string characters = detail::from_utf8(replacement);
  const size_t id = characters.size() == 1 ? vocabulary.find(characters[0]) : std::u32string::npos;
  if (id != std::u32string::npos) return static_cast<int32_t>(id);
  throw Error(fmt::format("--replace-unseen must be one character of the model's vocabulary, not \"{}\"", replacement));
}

std::string unseen_message(const Text& text, const std::map<char32_t, int64_t>& unseen) {
  return fmt::format("{} has characters outside the model's vocabulary: {}", text.name(), describe_characters(unseen));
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
  if (std::ssize(characters) > max_characters) {
    throw Error(
        fmt::format("the text has {} different characters, and the limit is {}. --encoding bytes reads any text",
                    characters.size(), max_characters));
  }
  std::vector<std::string> tokens;
  for (const char32_t character : characters) tokens.push_back(detail::to_utf8({&character, 1}));
  tokens_ = std::make_shared<const std::vector<std::string>>(std::move(tokens));
  characters_ = std::make_shared<const std::u32string>(std::move(characters));
}

Tokenizer::Tokenizer(BpeVocabulary vocabulary)
    : kind_(Kind::bpe), pairs_(std::make_shared<const detail::BytePairs>(std::move(vocabulary))) {
  tokens_ = {pairs_, &pairs_->tokens()};
}

std::string Tokenizer::serialize() const {
  if (kind_ == Kind::bytes) return Json{{"kind", "bytes"}}.dump();
  if (kind_ == Kind::characters) return Json{{"kind", "characters"}, {"tokens", *tokens_}}.dump();
  const BpeVocabulary& bpe = pairs_->vocabulary();
  return Json{{"kind", "bpe"}, {"tokens", bpe.tokens}, {"merges", bpe.merges}, {"added", bpe.added}}.dump();
}

Tokenizer Tokenizer::deserialize(std::string_view json) try {
  const Json fields = detail::parse_json(json);
  const auto list = [&](const char* key) { return fields.at(key).get<std::vector<std::string>>(); };
  const auto kind = fields.at("kind").get<std::string>();
  if (kind == "bytes") return {};
  if (kind == "bpe") return Tokenizer(BpeVocabulary{list("tokens"), list("merges"), list("added")});
  if (kind != "characters") throw Error(fmt::format("the vocabulary is of the unknown kind \"{}\"", kind));

  std::u32string characters;
  std::set<char32_t> seen;
  for (const std::string& token : list("tokens")) {
    const std::u32string decoded = detail::from_utf8(token);
    if (decoded.size() != 1 || !seen.insert(decoded[0]).second) {
      throw Error(fmt::format("the vocabulary is damaged: \"{}\" is repeated or is not one character", token));
    }
    characters += decoded;
  }
  return Tokenizer(std::move(characters));
} catch (const Json::exception& error) {
  throw Error(fmt::format("the vocabulary is damaged: {:.200}", error.what()));
}

Tokenizer Tokenizer::extended(const Text& text) const {
  const auto missing = unseen(text);
  return missing.empty() ? *this : Tokenizer(*characters_ + characters_of(missing));
}

int64_t Tokenizer::size() const { return std::ssize(*tokens_); }

const char* Tokenizer::unit() const {
  constexpr const char* units[] = {"character", "byte", "token"};
  return units[static_cast<int>(kind_)];
}

Encoding Tokenizer::encoding_for(Encoding requested) const {
  return kind_ == Kind::bytes && requested == Encoding::automatic ? Encoding::bytes : requested;
}

std::map<char32_t, int64_t> Tokenizer::unseen(const Text& text) const {
  if (text.is_bytes() && kind_ != Kind::bytes) {
    throw Error(
        fmt::format("--encoding bytes suits only a model that was trained on bytes; this one reads {}s", unit()));
  }
  if (kind_ != Kind::characters) return {};
  std::map<char32_t, int64_t> missing = text.counts();
  for (const char32_t character : *characters_) missing.erase(character);
  return missing;
}

Tensor Tokenizer::encode(const Text& text, const EncodeOptions& options) const {
  if (const auto missing = unseen(text); !missing.empty() && options.replacement.empty()) {
    throw Error(unseen_message(text, missing) + ". --replace-unseen CHARACTER puts a known one in their place");
  }
  const auto produce = [&](const IdSink& emit) {
    if (kind_ == Kind::bytes) return encode_bytes(text, emit);
    if (kind_ == Kind::bpe) return pairs_->encode(text, emit);
    const int32_t unseen_id = options.replacement.empty() ? 0 : replacement_id(*characters_, options.replacement);
    encode_characters(text, *characters_, unseen_id, emit);
  };
  const int64_t capacity = kind_ == Kind::characters || text.is_bytes() ? text.size() : utf8_bytes(text);
  if (size() <= 1 << 8) return collect<uint8_t>(uint8, capacity, produce);
  if (size() <= 1 << 16) return collect<uint16_t>(uint16, capacity, produce);
  return collect<int32_t>(int32, capacity, produce);
}

std::vector<int64_t> Tokenizer::encode(std::string_view text, const std::string& name) const {
  if (const size_t valid = detail::valid_utf8_prefix(text); valid < text.size() && kind_ != Kind::bytes) {
    throw Error(fmt::format("{} must be UTF-8, but byte 0x{:02X} at offset {} starts no character", name,
                            static_cast<unsigned char>(text[valid]), valid));
  }
  const Text decoded = Text::from_string(std::string(text), name, encoding_for());
  if (const auto missing = unseen(decoded); !missing.empty()) throw Error(unseen_message(decoded, missing));
  return encode(decoded).to_vector<int64_t>();
}

const std::string& Tokenizer::token(int64_t id) const {
  if (id < 0 || id >= size()) throw Error(fmt::format("token id {} is outside the vocabulary of {}", id, size()));
  return (*tokens_)[id];
}

std::string Tokenizer::decode(std::span<const int64_t> ids) const {
  std::string text;
  for (const int64_t id : ids) text += token(id);
  return kind_ == Kind::bpe ? detail::repair_utf8(text) : text;
}

std::optional<int64_t> Tokenizer::end_of_text() const {
  return pairs_ ? pairs_->added_id("<|endoftext|>") : std::nullopt;
}

const BpeVocabulary* Tokenizer::bpe_vocabulary() const { return pairs_ ? &pairs_->vocabulary() : nullptr; }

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
