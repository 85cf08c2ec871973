// What comes before a BPE's merges: normalising a text, finding its added tokens, and cutting the rest into words.
#pragma once

#include <array>
#include <unordered_map>

#include "tokenizer.h"

namespace flashgrad::gpt::detail {

/// GPT-2's rule. Runs are cut at PCRE2's largest count, so that a text with no spaces takes little memory.
inline constexpr const char* gpt2_words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}{1,65535}| ?\p{N}{1,65535})"
                                          R"(| ?[^\s\p{L}\p{N}]{1,65535}|\s{1,65535}(?!\S)|\s)";

/// Whether the text is known to change under NFC. A build without utf8proc knows of none.
bool changes_under_nfc(std::string_view text);

/// Finds any of many tokens in one pass.
class TokenFinder {
 public:
  void add(const std::string& token);
  /// The first token, the longest that starts there; or the empty text at the end.
  std::string_view find(std::string_view text) const;
  size_t longest() const { return longest_; }

 private:
  // A trie, whose root is node 0.
  std::unordered_map<uint64_t, uint32_t> children_;  ///< by a node and a byte, side by side
  std::vector<bool> ends_token_ = {false};
  std::array<bool, 256> starts_token_{};
  size_t longest_ = 0;
};

class WordRules {
 public:
  explicit WordRules(const BpeVocabulary& vocabulary);
  ~WordRules();
  WordRules(const WordRules&) = delete;
  WordRules& operator=(const WordRules&) = delete;

 private:
  friend class WordStream;
  class Pattern;

  std::vector<Pattern> splits_;
  bool prefix_space_;
  bool nfc_;
  TokenFinder added_first_;
  TokenFinder added_later_;
};

/// One pass over a text, in pieces that may end anywhere.
class WordStream {
 public:
  using Visitor = std::function<void(std::string_view word, bool is_added)>;

  explicit WordStream(const WordRules& rules) : rules_(rules) {}

  /// Visits the words that these bytes settle. After the last, a new text begins.
  void add(std::string_view bytes, bool last, const Visitor& visit);

 private:
  /// Takes what lies between the tokens that are found first.
  void add_stretch(std::string_view bytes, bool last, const Visitor& visit);
  void consume(size_t unsettled, const Visitor& visit);
  /// Takes the words of `text` under the splits from `level` on. Returns false at the first that ends after `limit`.
  bool split(std::string_view text, size_t level, const char* limit, const Visitor& visit);

  const WordRules& rules_;
  std::string unsearched_;
  std::string unnormalised_;
  std::string pending_;
  size_t used_ = 0;  ///< of `pending_`
  bool starts_stretch_ = true;
};

}  // namespace flashgrad::gpt::detail
