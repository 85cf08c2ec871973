#include "bpe_training.h"

#include <flashgrad/kernels/device.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <queue>
#include <utility>

#include "../util/strings.h"
#include "byte_pairs.h"
#include "items.h"

namespace flashgrad::gpt::detail {
namespace {

using WordCounts = std::unordered_map<std::string, int64_t>;

/// What learning takes, in bytes of memory for each different word and for each of its bytes.
constexpr int64_t memory_per_word = 64;
constexpr int64_t memory_per_byte = 12;

[[noreturn]] void refuse_words(const Text& text, int64_t memory) {
  throw OutOfMemory(fmt::format(
      "--tokenizer bpe:N needs more than {} bytes of memory for the different words of {}. Learn the tokens on a part "
      "of the text, and train on all of it with --init-from; or give --tokenizer characters",
      memory, text.name()));
}

WordCounts count_words(const Text& text, const std::vector<int64_t>& cuts, const std::vector<bool>& held_out,
                       int64_t memory) {
  const WordRules rules({});
  WordStream stream(rules);
  WordCounts counts;
  std::string key;
  int64_t needed = 0;
  const WordStream::Visitor count = [&](std::string_view word, bool /*is_added*/) {
    if (word.size() < 2 || counts[key = word]++ > 0) return;
    needed += memory_per_word + memory_per_byte * std::ssize(word);
    if (needed > memory) refuse_words(text, memory);
  };
  size_t part = 0;
  for_each_part(text, cuts, [&](std::u32string_view characters, bool ends_part) {
    if (held_out.empty() || !held_out[part]) stream.add(bytes_of(characters, text.is_bytes()), ends_part, count);
    part += ends_part ? 1 : 0;
  });
  return counts;
}

/// The different words as rows of tokens. Each pair knows where it stands, so a merge costs only as much as it changes,
/// and all of them together take linear time.
///
/// A stretch that no token reaches out of merges the same way wherever it stands. So no two merges spell the same
/// token, and a pair's count rises only during the merge that makes the later of its tokens.
class Merger {
 public:
  explicit Merger(WordCounts words) {
    lay_out(words);
    words = WordCounts();
    for (uint32_t place = 1; place < ids_.size(); ++place) add_pair(place, weight_at(place));
  }

  /// The commonest pair, and of equals the one with the lowest ids. Empty if none occurs twice.
  std::optional<std::pair<int32_t, int32_t>> commonest() {
    for (const uint64_t key : std::exchange(new_pairs_, {})) offer(key);
    while (!queue_.empty()) {
      const auto [count, inverse] = queue_.top();
      queue_.pop();
      if (const auto pair = pairs_.find(~inverse); pair != pairs_.end() && pair->second.count == count) {
        return std::pair(static_cast<int32_t>(~inverse >> 32), static_cast<int32_t>(~inverse));
      }
      offer(~inverse);
    }
    return {};
  }

  /// Makes the next token.
  void merge(int32_t left, int32_t right) {
    const auto result = static_cast<int32_t>(lengths_.size());
    lengths_.push_back(lengths_[left] + lengths_[right]);
    // The places rise, so a run of one token merges from its start.
    for (const uint32_t place : std::exchange(pairs_[pair_key(left, right)].places, {})) {
      if (ids_[place] != left || ids_[after(place)] != right) continue;
      const uint32_t second = after(place);
      const int64_t weight = weight_at(place);
      for (const uint32_t each : {before(place), place, second}) remove_pair(each, weight);
      ids_[place] = ids_[second] = ids_[place + lengths_[result] - 1] = result;
      for (const uint32_t each : {before(place), place}) add_pair(each, weight);
    }
  }

 private:
  static constexpr int32_t gap = -1;

  struct Pair {
    int64_t count = 0;
    std::vector<uint32_t> places;  ///< of its left token; some may have been merged away
  };

  /// Words that occur equally often stand together, so that they share one weight.
  void lay_out(const WordCounts& words) {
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

  int64_t weight_at(uint32_t place) const { return std::ranges::upper_bound(weights_, place, {}, &Weight::end)->count; }
  uint32_t after(uint32_t place) const { return place + lengths_[ids_[place]]; }
  uint32_t before(uint32_t place) const { return place - (ids_[place - 1] == gap ? 1 : lengths_[ids_[place - 1]]); }
  bool starts_pair(uint32_t place) const { return ids_[place] != gap && ids_[after(place)] != gap; }
  uint64_t key_at(uint32_t place) const { return pair_key(ids_[place], ids_[after(place)]); }

  void add_pair(uint32_t place, int64_t weight) {
    if (!starts_pair(place)) return;
    const auto [pair, is_new] = pairs_.try_emplace(key_at(place));
    pair->second.count += weight;
    pair->second.places.push_back(place);
    if (is_new) new_pairs_.push_back(pair->first);
  }

  void remove_pair(uint32_t place, int64_t weight) {
    const auto pair = starts_pair(place) ? pairs_.find(key_at(place)) : pairs_.end();
    if (pair != pairs_.end() && (pair->second.count -= weight) == 0) pairs_.erase(pair);
  }

  /// Queues a pair at its present count, or forgets one that can never be chosen.
  void offer(uint64_t key) {
    const auto pair = pairs_.find(key);
    if (pair == pairs_.end()) return;
    if (pair->second.count < 2) return void(pairs_.erase(pair));
    pair->second.places.shrink_to_fit();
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
  throw Error(
      fmt::format("N in --tokenizer bpe:N counts the 256 bytes too, and must be from 257 to 1000000, not {}", size));
}

int64_t memory_for_bpe() { return device_info(Device::cpu).memory_bytes / 4 * 3; }

BpeVocabulary train_bpe(const Text& text, int64_t size, const std::vector<int64_t>& cuts,
                        const std::vector<bool>& held_out, int64_t memory) try {
  BpeVocabulary bpe{.of_bytes = text.is_bytes()};
  for (int byte = 0; byte < 256; ++byte) bpe.tokens.push_back(spell_byte(byte));
  Merger merger(count_words(text, cuts, held_out, memory));
  while (std::ssize(bpe.tokens) < size) {
    const auto pair = merger.commonest();
    if (!pair) break;
    const auto [left, right] = *pair;
    bpe.merges.push_back(bpe.tokens[left] + " " + bpe.tokens[right]);
    bpe.tokens.push_back(bpe.tokens[left] + bpe.tokens[right]);
    merger.merge(left, right);
  }
  return bpe;
} catch (const std::bad_alloc&) {
  refuse_words(text, memory);
}

}  // namespace flashgrad::gpt::detail
