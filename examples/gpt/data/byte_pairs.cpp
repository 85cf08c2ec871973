#include "byte_pairs.h"

#include <fmt/format.h>

#include <algorithm>
#include <queue>
#include <utility>

#include "../util/strings.h"

namespace flashgrad::gpt::detail {

namespace {

constexpr size_t max_remembered_words = 1 << 17;
constexpr size_t max_remembered_word_bytes = 32;

}  // namespace

std::string spell_byte(unsigned char byte) {
  // The unprintable bytes are 0 to 32, 127 to 160, and 173.
  const int character = byte <= 32 ? 256 + byte : byte >= 127 && byte <= 160 ? 162 + byte : byte == 173 ? 323 : byte;
  return to_utf8(std::u32string(1, static_cast<char32_t>(character)));
}

void BytePairs::Stream::add(std::string_view bytes, bool last, std::vector<int32_t>& ids) {
  words_.add(bytes, last, [&](std::string_view word, bool is_added) {
    if (!is_added) {
      std::ranges::copy(ids_of(word), std::back_inserter(ids));
    } else if (const std::optional<int64_t> id = pairs_.added_id(std::string(word))) {
      ids.push_back(static_cast<int32_t>(*id));
    } else {
      throw Error(fmt::format("the text holds \"{}\", a token that was added with no row for it in the model", word));
    }
  });
}

const std::vector<int32_t>& BytePairs::Stream::ids_of(std::string_view word) {
  if (word.size() > max_remembered_word_bytes) return long_word_ = pairs_.encode_word(word);
  if (remembered_.size() == max_remembered_words) remembered_.clear();
  std::vector<int32_t>& ids = remembered_[std::string(word)];
  if (ids.empty()) ids = pairs_.encode_word(word);
  return ids;
}

BytePairs::BytePairs(BpeVocabulary vocabulary) : vocabulary_(std::move(vocabulary)), rules_(vocabulary_) {
  std::unordered_map<std::string_view, int32_t> ids;
  for (size_t id = 0; id < vocabulary_.tokens.size(); ++id) ids.emplace(vocabulary_.tokens[id], id);
  const auto id_of = [&](std::string_view token) {
    const auto found = ids.find(token);
    if (found == ids.end()) throw Error(fmt::format("the BPE vocabulary lacks the token \"{}\"", token));
    return found->second;
  };

  const int64_t own_tokens = vocabulary_.additions_start.value_or(std::ssize(vocabulary_.tokens));
  const auto own_id = [&](std::string_view token) {
    return ids.contains(token) && id_of(token) < own_tokens ? id_of(token) : -1;
  };

  std::unordered_map<char32_t, char> bytes;
  for (int byte = 0; byte < 256; ++byte) {
    byte_ids_[byte] = own_id(spell_byte(byte));
    bytes[next_utf8(spell_byte(byte)).character] = static_cast<char>(byte);
  }
  for (const std::string& spelling : vocabulary_.tokens) {
    std::string& token = tokens_.emplace_back();
    for (const char32_t character : from_utf8(spelling)) {
      const auto found = bytes.find(character);
      token += found == bytes.end() ? to_utf8({&character, 1}) : std::string(1, found->second);
    }
  }

  for (size_t rank = 0; rank < vocabulary_.merges.size(); ++rank) {
    const std::string& merge = vocabulary_.merges[rank];
    const size_t space = merge.find(' ');
    if (space == std::string::npos) throw Error(fmt::format("the BPE merge \"{}\" is not two tokens", merge));
    const std::string left = merge.substr(0, space);
    const std::string right = merge.substr(space + 1);
    merges_[pair_key(id_of(left), id_of(right))] = {static_cast<int32_t>(rank), id_of(left + right)};
  }

  // An added token stands for its own text, unless it is also how a byte or a merge is spelled: "é" is byte 0xE9.
  std::vector<bool> is_of_bytes(tokens_.size());
  for (const auto& [pair, merge] : merges_) is_of_bytes[merge.result] = true;
  for (const int32_t id : byte_ids_) {
    if (id >= 0) is_of_bytes[id] = true;
  }
  for (const std::string& token : vocabulary_.added) {
    if (!ids.contains(token)) continue;
    const int32_t id = added_ids_[token] = id_of(token);
    if (!is_of_bytes[id]) tokens_[id] = token;
  }
  if (!vocabulary_.unknown.empty()) unknown_id_ = own_id(vocabulary_.unknown);
  for (int64_t id = 0; vocabulary_.whole_words && id < std::min(own_tokens, std::ssize(tokens_)); ++id)
    word_ids_.emplace(tokens_[id], id);

  std::vector<int64_t> named = vocabulary_.ends;
  named.insert(named.end(), {vocabulary_.first.value_or(0), vocabulary_.last.value_or(0)});
  for (const int64_t id : named) {
    if (id < 0 || id >= std::ssize(tokens_)) throw Error(fmt::format("the BPE vocabulary lacks the token {}", id));
  }
}

std::optional<int64_t> BytePairs::added_id(const std::string& token) const {
  const auto found = added_ids_.find(token);
  if (found == added_ids_.end()) return {};
  return found->second;
}

std::vector<int32_t> BytePairs::encode_word(std::string_view word) const {
  if (const auto whole = word_ids_.find(word); whole != word_ids_.end()) return {whole->second};

  // A linked list, in which a merge keeps the left part and drops the right one.
  struct Part {
    int32_t id;
    int previous;
    int next;
  };
  int size = 0;
  std::vector<Part> parts;
  parts.reserve(word.size());
  bool follows_unknown = false;
  for (const unsigned char byte : word) {
    const bool is_unknown = byte_ids_[byte] < 0;
    const bool is_fused = std::exchange(follows_unknown, is_unknown) && vocabulary_.fuses_unknown;
    if (is_unknown && (vocabulary_.unknown.empty() || is_fused)) continue;
    if (is_unknown && unknown_id_ < 0) {
      throw Error(fmt::format("the text holds the byte 0x{:02X}, and the vocabulary lacks both it and the unk_token {}",
                              byte, vocabulary_.unknown));
    }
    parts.push_back({is_unknown ? unknown_id_ : byte_ids_[byte], size - 1, size + 1});
    ++size;
  }

  const auto merge_at = [&](int left) -> const Merge* {
    if (left < 0 || parts[left].next == size) return nullptr;
    const auto found = merges_.find(pair_key(parts[left].id, parts[parts[left].next].id));
    return found == merges_.end() ? nullptr : &found->second;
  };
  using RankAndPlace = std::pair<int32_t, int>;
  std::priority_queue<RankAndPlace, std::vector<RankAndPlace>, std::greater<>> queue;
  const auto offer = [&](int left) {
    if (const Merge* merge = merge_at(left)) queue.emplace(merge->rank, left);
  };

  for (int i = 0; i < size; ++i) offer(i);
  while (!queue.empty()) {
    const auto [rank, left] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;  // an earlier merge took one of the two
    Part& dropped = parts[parts[left].next];
    parts[left].id = merge->result;
    parts[left].next = dropped.next;
    if (dropped.next < size) parts[dropped.next].previous = left;
    dropped.next = size;
    offer(parts[left].previous);
    offer(left);
  }

  std::vector<int32_t> ids;
  for (int i = 0; i < size; i = parts[i].next) ids.push_back(parts[i].id);
  return ids;
}

}  // namespace flashgrad::gpt::detail
