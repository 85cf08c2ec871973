#include "bpe_training.h"

#include <fmt/format.h>

#include <queue>
#include <utility>

#include "byte_pairs.h"
#include "items.h"
#include "parse.h"

namespace flashgrad::gpt::detail {
namespace {

using WordCounts = std::unordered_map<std::string, int64_t>;

WordCounts count_words(const Text& text, const std::vector<int64_t>& cuts, const std::vector<bool>& held_out) {
  const WordRules rules({});
  WordStream stream(rules);
  WordCounts counts;
  std::string key;
  const WordStream::Visitor count = [&](std::string_view word, bool /*is_added*/) {
    if (word.size() > 1) ++counts[key = word];
  };
  size_t part = 0;
  for_each_part(text, cuts, [&](std::u32string_view characters, bool ends_part) {
    if (held_out.empty() || !held_out[part]) stream.add(bytes_of(characters, text.is_bytes()), ends_part, count);
    part += ends_part ? 1 : 0;
  });
  return counts;
}

/// The different words as linked lists of tokens. Each pair knows where it stands, so a merge costs only as much as it
/// changes, and all of them together take linear time.
class Merger {
 public:
  explicit Merger(const WordCounts& words) {
    for (const auto& [word, count] : words) {
      if (symbols_.size() + word.size() >= none) throw Error("--tokenizer: the text's different words exceed 4 GiB");
      const auto first = static_cast<uint32_t>(symbols_.size());
      for (const unsigned char byte : word) {
        const auto place = static_cast<uint32_t>(symbols_.size());
        symbols_.push_back({byte, place == first ? none : place - 1, place + 1, static_cast<uint32_t>(counts_.size())});
      }
      symbols_.back().next = none;
      counts_.push_back(count);
    }
    for (uint32_t place = 0; place < symbols_.size(); ++place) tally(place, 1);
  }

  /// The commonest pair, and of equals the one with the lowest ids. Empty if none occurs twice.
  std::optional<std::pair<int32_t, int32_t>> commonest() {
    for (const uint64_t key : std::exchange(grown_, {})) {
      pairs_[key].has_grown = false;
      queue_.emplace(pairs_[key].count, ~key);
    }
    while (!queue_.empty() && queue_.top().first >= 2) {
      const auto [count, inverse] = queue_.top();
      queue_.pop();
      if (pairs_[~inverse].count == count)
        return std::pair(static_cast<int32_t>(~inverse >> 32), static_cast<int32_t>(~inverse));
      queue_.emplace(pairs_[~inverse].count, inverse);
    }
    return {};
  }

  void merge(int32_t left, int32_t right, int32_t result) {
    std::vector<uint32_t> places = std::exchange(pairs_[pair_key(left, right)].places, {});
    if (left == right) std::ranges::sort(places);  // a run merges from its start
    for (const uint32_t place : places) {
      Symbol& kept = symbols_[place];
      if (kept.id != left || kept.next == none || symbols_[kept.next].id != right) continue;
      for (const uint32_t each : {kept.previous, place, kept.next}) tally(each, -1);
      kept.id = result;
      kept.next = std::exchange(symbols_[kept.next].next, none);
      if (kept.next != none) symbols_[kept.next].previous = place;
      for (const uint32_t each : {kept.previous, place}) tally(each, 1);
    }
  }

 private:
  static constexpr uint32_t none = UINT32_MAX;

  struct Symbol {
    int32_t id;
    uint32_t previous;
    uint32_t next;
    uint32_t word;
  };
  struct Pair {
    int64_t count = 0;
    std::vector<uint32_t> places;  ///< of its left symbol; some may have been merged away
    bool has_grown = false;
  };

  /// Counts the pair that starts at `place` in or out.
  void tally(uint32_t place, int sign) {
    if (place == none || symbols_[place].next == none) return;
    const Symbol& left = symbols_[place];
    const uint64_t key = pair_key(left.id, symbols_[left.next].id);
    Pair& pair = pairs_[key];
    pair.count += sign * counts_[left.word];
    if (sign < 0) return;
    pair.places.push_back(place);
    if (!std::exchange(pair.has_grown, true)) grown_.push_back(key);
  }

  std::vector<Symbol> symbols_;
  std::vector<int64_t> counts_;  ///< of each word
  std::unordered_map<uint64_t, Pair> pairs_;
  std::vector<uint64_t> grown_;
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

BpeVocabulary train_bpe(const Text& text, int64_t size, const std::vector<int64_t>& cuts,
                        const std::vector<bool>& held_out) {
  BpeVocabulary bpe{.of_bytes = text.is_bytes()};
  for (int byte = 0; byte < 256; ++byte) bpe.tokens.push_back(spell_byte(byte));
  Merger merger(count_words(text, cuts, held_out));
  std::unordered_map<std::string, int32_t> ids;  // two merges may spell the same token
  while (std::ssize(bpe.tokens) < size) {
    const auto pair = merger.commonest();
    if (!pair) break;
    const auto [left, right] = *pair;
    const auto [token, is_new] = ids.emplace(bpe.tokens[left] + bpe.tokens[right], bpe.tokens.size());
    bpe.merges.push_back(bpe.tokens[left] + " " + bpe.tokens[right]);
    if (is_new) bpe.tokens.push_back(token->first);
    merger.merge(left, right, token->second);
  }
  return bpe;
}

}  // namespace flashgrad::gpt::detail
