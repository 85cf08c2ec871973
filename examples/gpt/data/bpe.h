// Byte-level byte-pair encoding: cut the text into words, spell each in bytes, then merge neighbours by rank.
#pragma once

#include <array>
#include <optional>
#include <unordered_map>

#include "tokenizer.h"

namespace flashgrad::gpt::detail {

/// GPT-2's rule. Runs are cut at PCRE2's largest count, so that a text with no spaces takes little memory.
inline constexpr const char* gpt2_words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}{1,65535}| ?\p{N}{1,65535})"
                                          R"(| ?[^\s\p{L}\p{N}]{1,65535}|\s{1,65535}(?!\S)|\s)";

/// Bytes that are not UTF-8 stay as they are.
std::string in_nfc(std::string_view text);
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

/// The compiled rules for cutting a text into words.
class PreTokenizer {
 public:
  explicit PreTokenizer(const BpeVocabulary& vocabulary);
  ~PreTokenizer();
  PreTokenizer(const PreTokenizer&) = delete;
  PreTokenizer& operator=(const PreTokenizer&) = delete;

 private:
  friend class WordStream;
  class Pattern;

  std::vector<Pattern> splits_;
  bool prefix_space_;
  bool nfc_;
  TokenFinder added_first_;
  TokenFinder added_later_;
};

/// Splits a text into words, streaming it in chunks that may end anywhere.
class WordStream {
 public:
  using Visitor = std::function<void(std::string_view word, bool is_added)>;

  explicit WordStream(const PreTokenizer& rules) : rules_(rules) {}

  /// Visits the words that no later bytes can change. After the last, a new text begins.
  void add(std::string_view bytes, bool last, const Visitor& visit);

 private:
  /// Takes the text between two tokens of `added_first`.
  void add_segment(std::string_view bytes, bool last, const Visitor& visit);
  /// Visits the words and added tokens of `pending_`, except those that reach into its last `held_back` bytes.
  void consume(size_t held_back, const Visitor& visit);
  /// Takes the words of `text` under the splits from `level` on. Returns false at the first that ends after `limit`.
  bool split(std::string_view text, size_t level, const char* limit, const Visitor& visit);

  const PreTokenizer& rules_;
  // The text passes through these buffers in order.
  std::string unsearched_;  ///< for the tokens of `added_first`
  std::string unnormalised_;
  std::string pending_;  ///< not yet cut into words
  size_t used_ = 0;      ///< of `pending_`
  bool starts_segment_ = true;
};

/// How GPT-2's files write a byte: as itself if it is printable, and otherwise as a character from U+0100 on.
std::string spell_byte(unsigned char byte);

inline uint64_t pair_key(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

/// A vocabulary with the lookup tables for encoding.
class BpeEncoder {
 public:
  explicit BpeEncoder(BpeVocabulary vocabulary);

  const BpeVocabulary& vocabulary() const { return vocabulary_; }
  /// Each token's bytes, by id.
  const std::vector<std::string>& tokens() const { return tokens_; }
  std::optional<int64_t> added_id(const std::string& token) const;

  /// One pass over a text.
  class Stream {
   public:
    explicit Stream(const BpeEncoder& encoder) : encoder_(encoder), words_(encoder.rules_) {}

    /// Appends the ids that no later bytes can change. After the last, a new text begins.
    void add(std::string_view bytes, bool last, std::vector<int32_t>& ids);

   private:
    const std::vector<int32_t>& ids_of(std::string_view word);

    const BpeEncoder& encoder_;
    WordStream words_;
    std::unordered_map<std::string, std::vector<int32_t>> cache_;
    std::vector<int32_t> long_word_;
  };

 private:
  struct Merge {
    int32_t rank;
    int32_t result;
  };

  std::vector<int32_t> encode_word(std::string_view word) const;

  BpeVocabulary vocabulary_;
  PreTokenizer rules_;
  std::vector<std::string> tokens_;
  std::array<int32_t, 256> byte_ids_{};  ///< -1 for a byte that has no token
  int32_t unknown_id_ = -1;
  std::unordered_map<uint64_t, Merge> merges_;  ///< by the two ids, side by side
  std::unordered_map<std::string, int32_t> added_ids_;
  std::unordered_map<std::string_view, int32_t> word_ids_;  ///< by their bytes, under `whole_words`
};

}  // namespace flashgrad::gpt::detail
