#include "token_encoder.h"

#include <flashgrad/ops/creation.h>
#include <flashgrad/ops/views.h>

#include <algorithm>

#include "../util/strings.h"
#include "items.h"

namespace flashgrad::gpt::detail {

TokenEncoder::TokenEncoder(const Tokenizer& tokenizer, bool is_bytes, const EncodeOptions& options)
    : is_bytes_(is_bytes) {
  if (tokenizer.bpe_) bpe_stream_.emplace(*tokenizer.bpe_);
  if (tokenizer.characters_) fill_table(*tokenizer.characters_, options.replacement);
}

std::span<const int32_t> TokenEncoder::ids_of(std::u32string_view characters, bool ends_part) {
  ids_.clear();
  if (bpe_stream_) {
    bpe_stream_->add(bytes_of(characters, is_bytes_), ends_part, ids_);
  } else if (table_.empty()) {
    for (const unsigned char byte : bytes_of(characters, is_bytes_)) ids_.push_back(byte);
  } else {
    const auto beyond = static_cast<char32_t>(table_.size() - 1);
    ids_.resize(characters.size());
    std::ranges::transform(characters, ids_.begin(), [&](char32_t c) { return table_[std::min(c, beyond)]; });
  }
  return ids_;
}

void TokenEncoder::fill_table(const std::u32string& vocabulary, const std::string& replacement) {
  const std::u32string replacement_characters = from_utf8(replacement);
  const size_t unseen = replacement_characters.empty()       ? 0
                        : replacement_characters.size() == 1 ? vocabulary.find(replacement_characters)
                                                             : std::u32string::npos;
  if (unseen == std::u32string::npos)
    fail("--replace-unseen must be one character of the model's vocabulary, not \"{}\"", replacement);
  table_ = {static_cast<int32_t>(unseen)};
  for (size_t id = 0; id < vocabulary.size(); ++id) {
    if (vocabulary[id] == no_character) continue;
    table_.resize(std::max(table_.size(), size_t{vocabulary[id]} + 2), static_cast<int32_t>(unseen));
    table_[vocabulary[id]] = static_cast<int32_t>(id);
  }
}

namespace {

int64_t max_token_count(const Tokenizer& tokenizer, const Text& text) {
  if (tokenizer.kind() == Tokenizer::Kind::characters) return text.size();
  int64_t bytes = 0;
  for (const auto& [character, count] : text.counts())
    bytes += count * std::ssize(bytes_of({&character, 1}, text.is_bytes()));
  const BpeVocabulary* bpe = tokenizer.bpe_vocabulary();
  // NFC makes a text at most three times as long.
  return bpe == nullptr ? bytes : bytes * ((bpe->nfc ? 3 : 1) + (bpe->prefix_space ? 1 : 0)) + 2;
}

/// `memory` is sized for the worst case. The system commits only the pages that are written.
template <class Id>
Tokens collect(const Tensor& memory, TokenEncoder& encoder, const BpeVocabulary* bpe, const Text& text,
               const std::vector<int64_t>& cuts) {
  const std::span<Id> output = memory.span<Id>();
  std::vector<int64_t> bounds = {0};
  bounds.reserve(text.item_count() + 1);
  int64_t size = 0;
  const bool adds_first_and_last = bpe != nullptr && text.item_count() == 0;
  if (adds_first_and_last && bpe->first) output[size++] = static_cast<Id>(*bpe->first);
  for_each_part(text, cuts, [&](std::u32string_view characters, bool ends_part) {
    const std::span<const int32_t> ids = encoder.ids_of(characters, ends_part);
    if (std::ssize(ids) > std::ssize(output) - size) throw Error("the text changed while it was being read");
    std::ranges::transform(ids, output.data() + size, [](int32_t id) { return static_cast<Id>(id); });
    size += std::ssize(ids);
    if (ends_part) bounds.push_back(size);
  });
  if (adds_first_and_last && bpe->last) {
    output[size] = static_cast<Id>(*bpe->last);
    bounds.back() = ++size;
  }
  return {size == memory.numel() ? memory : narrow(memory, 0, 0, size), std::move(bounds)};
}

}  // namespace

void for_each_part(const Text& text, const std::vector<int64_t>& cuts, const PartVisitor& visit) {
  if (text.item_count() > 0) return text.for_each_piece([&](std::u32string_view item) { visit(item, true); });
  int64_t position = 0;
  auto cut = cuts.begin();
  text.for_each_piece([&](std::u32string_view piece) {
    for (; cut != cuts.end() && *cut <= position + std::ssize(piece); position = *cut++) {
      visit(piece.substr(0, *cut - position), true);
      piece.remove_prefix(*cut - position);
    }
    visit(piece, false);
    position += std::ssize(piece);
  });
  visit({}, true);
}

void check_seen(const Tokenizer& tokenizer, const Text& text, const EncodeOptions& options) {
  if (const auto missing = tokenizer.unseen(text); !missing.empty() && options.replacement.empty())
    throw Error(unseen_message(text, missing) + ". --replace-unseen CHARACTER puts a known one in their place");
}

Tokens encode_parts(const Tokenizer& tokenizer, const Text& text, const std::vector<int64_t>& cuts,
                    const EncodeOptions& options) {
  check_seen(tokenizer, text, options);
  TokenEncoder encoder(tokenizer, text.is_bytes(), options);
  const auto memory = [&](DType dtype) { return empty({max_token_count(tokenizer, text)}, {.dtype = dtype}); };
  if (tokenizer.size() <= 1 << 8)
    return collect<uint8_t>(memory(uint8), encoder, tokenizer.bpe_vocabulary(), text, cuts);
  if (tokenizer.size() <= 1 << 16)
    return collect<uint16_t>(memory(uint16), encoder, tokenizer.bpe_vocabulary(), text, cuts);
  return collect<int32_t>(memory(int32), encoder, tokenizer.bpe_vocabulary(), text, cuts);
}

std::optional<int64_t> find_token(const Tokenizer& tokenizer, std::string_view text) {
  for (int64_t id = 0; id < tokenizer.size(); ++id) {
    if (tokenizer.token(id) == text) return id;
  }
  return {};
}

int64_t opening_token(const Tokenizer& tokenizer) {
  if (const auto id = tokenizer.start_of_text()) return *id;
  if (const auto id = tokenizer.end_of_text()) return *id;
  return find_token(tokenizer, "\n").value_or(find_token(tokenizer, " ").value_or(0));
}

std::string unseen_message(const Text& text, const std::map<char32_t, int64_t>& unseen) {
  return fmt::format("{} has characters outside the model's vocabulary: {}", text.name(), describe_characters(unseen));
}

}  // namespace flashgrad::gpt::detail
