// Applying a BPE's merges, and learning them.
#include "bpe.h"

#include <flashgrad/kernels/device.h>

#include <algorithm>
#include <map>
#include <queue>
#include <utility>

#include "../util/strings.h"
#include "items.h"
#include "token_encoder.h"

namespace flashgrad::gpt::detail {
namespace {

constexpr size_t max_cached_words = 1 << 17;
constexpr size_t max_cached_word_bytes = 32;

}  // namespace

std::string spell_byte(unsigned char byte) {
  // The unprintable bytes are 0 to 32, 127 to 160, and 173.
  const int character = byte <= 32 ? 256 + byte : byte >= 127 && byte <= 160 ? 162 + byte : byte == 173 ? 323 : byte;
  return to_utf8(std::u32string(1, static_cast<char32_t>(character)));
}

void BpeEncoder::Stream::add(std::string_view bytes, bool last, std::vector<int32_t>& ids) {
  words_.add(bytes, last, [&](std::string_view word, bool is_added) {
    if (!is_added) {
      std::ranges::copy(ids_of(word), std::back_inserter(ids));
    } else if (const std::optional<int64_t> id = encoder_.added_id(std::string(word))) {
      ids.push_back(static_cast<int32_t>(*id));
    } else {
      fail("the text holds \"{}\", a token that was added with no row for it in the model", word);
    }
  });
}

const std::vector<int32_t>& BpeEncoder::Stream::ids_of(std::string_view word) {
  if (word.size() > max_cached_word_bytes) return long_word_ = encoder_.encode_word(word);
  if (cache_.size() == max_cached_words) cache_.clear();
  std::vector<int32_t>& ids = cache_[std::string(word)];
  if (ids.empty()) ids = encoder_.encode_word(word);
  return ids;
}

BpeEncoder::BpeEncoder(BpeVocabulary vocabulary) : vocabulary_(std::move(vocabulary)), rules_(vocabulary_) {
  std::unordered_map<std::string_view, int32_t> ids;
  for (size_t id = 0; id < vocabulary_.tokens.size(); ++id) ids.emplace(vocabulary_.tokens[id], id);
  const auto id_of = [&](std::string_view token) {
    const auto found = ids.find(token);
    if (found == ids.end()) fail("the BPE vocabulary lacks the token \"{}\"", token);
    return found->second;
  };

  const int64_t base_token_count = vocabulary_.additions_start.value_or(std::ssize(vocabulary_.tokens));
  const auto base_id = [&](std::string_view token) {
    return ids.contains(token) && id_of(token) < base_token_count ? id_of(token) : -1;
  };

  std::unordered_map<char32_t, char> bytes;
  for (int byte = 0; byte < 256; ++byte) {
    byte_ids_[byte] = base_id(spell_byte(byte));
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
    if (space == std::string::npos) fail("the BPE merge \"{}\" is not two tokens", merge);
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
  if (!vocabulary_.unknown.empty()) unknown_id_ = base_id(vocabulary_.unknown);
  for (int64_t id = 0; vocabulary_.whole_words && id < std::min(base_token_count, std::ssize(tokens_)); ++id)
    word_ids_.emplace(tokens_[id], id);

  std::vector<int64_t> named = vocabulary_.ends;
  named.insert(named.end(), {vocabulary_.first.value_or(0), vocabulary_.last.value_or(0)});
  for (const int64_t id : named) {
    if (id < 0 || id >= std::ssize(tokens_)) fail("the BPE vocabulary lacks the token {}", id);
  }
}

std::optional<int64_t> BpeEncoder::added_id(const std::string& token) const {
  const auto found = added_ids_.find(token);
  if (found == added_ids_.end()) return {};
  return found->second;
}

std::vector<int32_t> BpeEncoder::encode_word(std::string_view word) const {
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
    if (is_unknown && unknown_id_ < 0)
      fail("the text holds the byte 0x{:02X}, and the vocabulary lacks both it and the unk_token {}", byte,
           vocabulary_.unknown);
    parts.push_back({is_unknown ? unknown_id_ : byte_ids_[byte], size - 1, size + 1});
    ++size;
  }

  const auto merge_at = [&](int left) -> const Merge* {
    if (left < 0 || parts[left].next == size) return nullptr;
    const auto found = merges_.find(pair_key(parts[left].id, parts[parts[left].next].id));
    return found == merges_.end() ? nullptr : &found->second;
  };
  using RankAndPosition = std::pair<int32_t, int>;
  std::priority_queue<RankAndPosition, std::vector<RankAndPosition>, std::greater<>> queue;
  const auto enqueue = [&](int left) {
    if (const Merge* merge = merge_at(left)) queue.emplace(merge->rank, left);
  };

  for (int i = 0; i < size; ++i) enqueue(i);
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
    enqueue(parts[left].previous);
    enqueue(left);
  }

  std::vector<int32_t> ids;
  for (int i = 0; i < size; i = parts[i].next) ids.push_back(parts[i].id);
  return ids;
}

namespace {

using WordCounts = std::unordered_map<std::string, int64_t>;

/// The memory that training needs, in bytes per distinct word and per byte of such a word.
constexpr int64_t memory_per_word = 64;
constexpr int64_t memory_per_byte = 12;

[[noreturn]] void throw_too_many_words(const Text& text, int64_t memory) {
  throw OutOfMemory(fmt::format(
      "--tokenizer bpe:N needs more than {} bytes of memory for the different words of {}. Learn the tokens on a part "
      "of the text, and train on all of it with --init-from; or give --tokenizer characters",
      memory, text.name()));
}

WordCounts count_words(const Text& text, const std::vector<int64_t>& cuts, const std::vector<bool>& held_out,
                       int64_t memory) {
  const PreTokenizer rules({});
  WordStream stream(rules);
  WordCounts counts;
  std::string key;
  int64_t needed = 0;
  const WordStream::Visitor count = [&](std::string_view word, bool /*is_added*/) {
    if (word.size() < 2 || counts[key = word]++ > 0) return;
    needed += memory_per_word + memory_per_byte * std::ssize(word);
    if (needed > memory) throw_too_many_words(text, memory);
  };
  size_t part = 0;
  for_each_part(text, cuts, [&](std::u32string_view characters, bool ends_part) {
    if (held_out.empty() || !held_out[part]) {
      for (const std::u32string_view field : fields_of(characters))
        stream.add(bytes_of(field, text.is_bytes()), ends_part, count);
    }
    part += ends_part ? 1 : 0;
  });
  return counts;
}

/// Holds the distinct words as token sequences. Each pair lists its positions, so a merge touches only what it changes,
/// and all merges together take linear time.
///
/// A run of bytes that no token crosses merges the same way wherever it occurs. So no two merges give the same token,
/// and a pair's count rises only during the merge that creates the newer of its two tokens.
class BpeTrainer {
 public:
  explicit BpeTrainer(WordCounts words) {
    store_words(words);
    words = WordCounts();
    for (uint32_t position = 1; position < ids_.size(); ++position) add_pair(position, weight_at(position));
  }

  /// The most frequent pair, and of equals the one with the lowest ids. Empty if none occurs twice.
  std::optional<std::pair<int32_t, int32_t>> most_frequent_pair() {
    for (const uint64_t key : std::exchange(new_pairs_, {})) enqueue(key);
    while (!queue_.empty()) {
      const auto [count, inverse] = queue_.top();
      queue_.pop();
      if (const auto pair = pairs_.find(~inverse); pair != pairs_.end() && pair->second.count == count)
        return std::pair(static_cast<int32_t>(~inverse >> 32), static_cast<int32_t>(~inverse));
      enqueue(~inverse);
    }
    return {};
  }

  /// Makes the next token.
  void merge(int32_t left, int32_t right) {
    const auto result = static_cast<int32_t>(lengths_.size());
    lengths_.push_back(lengths_[left] + lengths_[right]);
    // The positions rise, so a run of one token merges from its start.
    for (const uint32_t position : std::exchange(pairs_[pair_key(left, right)].positions, {})) {
      if (ids_[position] != left || ids_[after(position)] != right) continue;
      const uint32_t second = after(position);
      const int64_t weight = weight_at(position);
      for (const uint32_t each : {before(position), position, second}) remove_pair(each, weight);
      ids_[position] = ids_[second] = ids_[position + lengths_[result] - 1] = result;
      for (const uint32_t each : {before(position), position}) add_pair(each, weight);
    }
  }

 private:
  static constexpr int32_t gap = -1;

  struct Pair {
    int64_t count = 0;
    std::vector<uint32_t> positions;  ///< of its left token; some may have been merged away
  };

  /// Words that occur equally often stand together, so that they share one weight.
  void store_words(const WordCounts& words) {
    std::map<int64_t, std::vector<const std::string*>> by_count;
    size_t size = 1;
    for (const auto& [word, count] : words) {
      by_count[count].push_back(&word);
      size += word.size() + 1;
    }
    if (size >= UINT32_MAX) throw Error("--tokenizer: the text's different words exceed 4 GiB");
    ids_.reserve(size);
    ids_.push_back(gap);
    for (const auto& [count, group] : by_count) {
      for (const std::string* word : group) {
        for (const unsigned char byte : *word) ids_.push_back(byte);
        ids_.push_back(gap);
      }
      weights_.push_back({static_cast<uint32_t>(ids_.size()), count});
    }
  }

  int64_t weight_at(uint32_t position) const {
    return std::ranges::upper_bound(weights_, position, {}, &Weight::end)->count;
  }
  uint32_t after(uint32_t position) const { return position + lengths_[ids_[position]]; }
  uint32_t before(uint32_t position) const {
    return position - (ids_[position - 1] == gap ? 1 : lengths_[ids_[position - 1]]);
  }
  bool starts_pair(uint32_t position) const { return ids_[position] != gap && ids_[after(position)] != gap; }
  uint64_t key_at(uint32_t position) const { return pair_key(ids_[position], ids_[after(position)]); }

  void add_pair(uint32_t position, int64_t weight) {
    if (!starts_pair(position)) return;
    const auto [pair, is_new] = pairs_.try_emplace(key_at(position));
    pair->second.count += weight;
    pair->second.positions.push_back(position);
    if (is_new) new_pairs_.push_back(pair->first);
  }

  void remove_pair(uint32_t position, int64_t weight) {
    const auto pair = starts_pair(position) ? pairs_.find(key_at(position)) : pairs_.end();
    if (pair != pairs_.end() && (pair->second.count -= weight) == 0) pairs_.erase(pair);
  }

  /// Queues a pair at its present count, or forgets one that can never be chosen.
  void enqueue(uint64_t key) {
    const auto pair = pairs_.find(key);
    if (pair == pairs_.end()) return;
    if (pair->second.count < 2) return void(pairs_.erase(pair));
    pair->second.positions.shrink_to_fit();
    queue_.emplace(pair->second.count, ~key);
  }

  struct Weight {
    uint32_t end;  ///< of the words that occur `count` times
    int64_t count;
  };

  /// One for each byte, with a gap around each word. A token's id stands at its first byte and at its last.
  std::vector<int32_t> ids_;
  std::vector<uint32_t> lengths_ = std::vector<uint32_t>(256, 1);  ///< of each token, in bytes
  std::vector<Weight> weights_;
  std::unordered_map<uint64_t, Pair> pairs_;
  std::vector<uint64_t> new_pairs_;
  std::priority_queue<std::pair<int64_t, uint64_t>> queue_;  ///< counts, which may have fallen since, and inverted keys
};

}  // namespace

int64_t bpe_size(const std::string& tokenizer) {
  if (tokenizer == "characters") return 0;
  if (!tokenizer.starts_with("bpe:")) throw Error("--tokenizer must be characters or bpe:N, not \"" + tokenizer + "\"");
  const auto size = parse_number<int64_t>(tokenizer.substr(4), "N in --tokenizer bpe:N");
  if (size > 256 && size <= 1'000'000) return size;
  fail("N in --tokenizer bpe:N counts the 256 bytes too, and must be from 257 to 1000000, not {}", size);
}

int64_t memory_for_bpe() { return device_info(Device::cpu).memory_bytes / 4 * 3; }

BpeVocabulary train_bpe(const Text& text, int64_t size, const std::vector<int64_t>& cuts,
                        const std::vector<bool>& held_out, int64_t memory) try {
  BpeVocabulary bpe{.of_bytes = text.is_bytes()};
  for (int byte = 0; byte < 256; ++byte) bpe.tokens.push_back(spell_byte(byte));
  BpeTrainer trainer(count_words(text, cuts, held_out, memory));
  while (std::ssize(bpe.tokens) < size) {
    const auto pair = trainer.most_frequent_pair();
    if (!pair) break;
    const auto [left, right] = *pair;
    bpe.merges.push_back(bpe.tokens[left] + " " + bpe.tokens[right]);
    bpe.tokens.push_back(bpe.tokens[left] + bpe.tokens[right]);
    trainer.merge(left, right);
  }
  return bpe;
} catch (const std::bad_alloc&) {
  throw_too_many_words(text, memory);
}

}  // namespace flashgrad::gpt::detail
