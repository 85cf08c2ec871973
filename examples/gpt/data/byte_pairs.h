// Byte-level byte-pair encoding: cut the text into words, spell each in bytes, then merge neighbours by rank.
#pragma once

#include <array>
#include <optional>
#include <unordered_map>

#include "words.h"

namespace flashgrad::gpt::detail {

/// How GPT-2's files write a byte: as itself if it is printable, and otherwise as a character from U+0100 on.
std::string spell_byte(unsigned char byte);

inline uint64_t pair_key(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

class BytePairs {
 public:
  explicit BytePairs(BpeVocabulary vocabulary);

  const BpeVocabulary& vocabulary() const { return vocabulary_; }
  /// Each token's bytes, by id.
  const std::vector<std::string>& tokens() const { return tokens_; }
  std::optional<int64_t> added_id(const std::string& token) const;

  /// One pass over a text.
  class Stream {
   public:
    explicit Stream(const BytePairs& pairs) : pairs_(pairs), words_(pairs.rules_) {}

    /// Appends the ids that are settled by these bytes. After the last, a new text begins.
    void add(std::string_view bytes, bool last, std::vector<int32_t>& ids);

   private:
    const std::vector<int32_t>& ids_of(std::string_view word);

    const BytePairs& pairs_;
    WordStream words_;
    std::unordered_map<std::string, std::vector<int32_t>> remembered_;
    std::vector<int32_t> long_word_;
  };

 private:
  struct Merge {
    int32_t rank;
    int32_t result;
  };

  std::vector<int32_t> encode_word(std::string_view word) const;

  BpeVocabulary vocabulary_;
  WordRules rules_;
  std::vector<std::string> tokens_;
  std::array<int32_t, 256> byte_ids_{};  ///< -1 for a byte that has no token
  int32_t unknown_id_ = -1;
  std::unordered_map<uint64_t, Merge> merges_;  ///< by the two ids, side by side
  std::unordered_map<std::string, int32_t> added_ids_;
  std::unordered_map<std::string_view, int32_t> word_ids_;  ///< by their bytes, under `whole_words`
};

}  // namespace flashgrad::gpt::detail
