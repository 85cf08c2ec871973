// GPT-2's byte-level byte-pair encoding: cut the text into words, spell each in bytes, then merge neighbours by rank.
#pragma once

#include <array>
#include <optional>
#include <unordered_map>

#include "../tokenizer.h"

namespace flashgrad::gpt::detail {

/// How GPT-2's files write a byte: as itself if it is printable, and otherwise as a character from U+0100 on.
std::string spell_byte(unsigned char byte);

class BytePairs {
 public:
  explicit BytePairs(BpeVocabulary vocabulary);
  ~BytePairs();
  BytePairs(const BytePairs&) = delete;
  BytePairs& operator=(const BytePairs&) = delete;

  const BpeVocabulary& vocabulary() const { return vocabulary_; }
  /// Each token's bytes, by id.
  const std::vector<std::string>& tokens() const { return tokens_; }
  std::optional<int64_t> added_id(const std::string& token) const;

  /// One pass over a text.
  class Stream {
   public:
    explicit Stream(const BytePairs& pairs) : pairs_(pairs) {}

    /// Appends the ids that are settled by these bytes, which are whole characters. After the last, a new text begins.
    void add(std::string_view bytes, bool last, std::vector<int32_t>& ids);

   private:
    size_t consume(size_t limit, std::vector<int32_t>& ids);
    const std::vector<int32_t>& ids_of(std::string_view word);

    const BytePairs& pairs_;
    std::string pending_;
    std::unordered_map<std::string, std::vector<int32_t>> remembered_;
    std::vector<int32_t> long_word_;
  };

 private:
  class Pattern;

  struct Merge {
    int32_t rank;
    int32_t result;
  };

  std::vector<int32_t> encode_word(std::string_view word) const;

  BpeVocabulary vocabulary_;
  std::vector<std::string> tokens_;
  std::array<int32_t, 256> byte_ids_{};
  std::unordered_map<uint64_t, Merge> merges_;  ///< by the two ids, side by side
  std::unordered_map<std::string, int32_t> added_ids_;
  std::unique_ptr<Pattern> words_;
  std::unique_ptr<Pattern> added_;  ///< null if there are no added tokens
  size_t lookahead_ = 4;            ///< how many bytes after a word may still change where it ends
};

}  // namespace flashgrad::gpt::detail
