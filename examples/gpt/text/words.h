// What comes before a BPE's merges: normalising a text, finding its added tokens, and cutting the rest into words.
#pragma once

#include <array>
#include <unordered_map>

#include "../tokenizer.h"

namespace flashgrad::gpt::detail {

/// GPT-2's rule. Runs are cut at PCRE2's largest count, so that a text with no spaces takes little memory.
inline constexpr const char* gpt2_words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}{1,65535}| ?\p{N}{1,65535})"
                                          R"(| ?[^\s\p{L}\p{N}]{1,65535}|\s{1,65535}(?!\S)|\s)";

class WordRules {
 public:
  explicit WordRules(const BpeVocabulary& vocabulary);
  ~WordRules();
  WordRules(const WordRules&) = delete;
  WordRules& operator=(const WordRules&) = delete;

 private:
  friend class WordStream;
  class Pattern;

  /// The first added token, the longest that starts there; or the empty text at the end.
  std::string_view find_added(std::string_view text) const;

  std::vector<Pattern> splits_;
  bool prefix_space_;
  bool nfc_;
  // The added tokens as a trie, whose root is node 0.
  std::unordered_map<uint64_t, uint32_t> children_;  ///< by a node and a byte, side by side
  std::vector<bool> ends_token_ = {false};
  std::array<bool, 256> starts_token_{};
  size_t lookahead_ = 8;  ///< how many bytes after a word may still change where it ends, but for white space
};

/// One pass over a text, in pieces that may end anywhere.
class WordStream {
 public:
  using Visitor = std::function<void(std::string_view word, bool is_added)>;

  explicit WordStream(const WordRules& rules) : rules_(rules) {}

  /// Visits the words that these bytes settle. After the last, a new text begins.
  void add(std::string_view bytes, bool last, const Visitor& visit);

 private:
  void consume(size_t unsettled, const Visitor& visit);
  /// Takes the words of `text` under the splits from `level` on. Returns false at the first that ends after `limit`.
  bool split(std::string_view text, size_t level, const char* limit, const Visitor& visit);

  const WordRules& rules_;
  std::string unnormalised_;
  std::string pending_;
  size_t used_ = 0;  ///< of `pending_`
  bool starts_stretch_ = true;
};

}  // namespace flashgrad::gpt::detail
