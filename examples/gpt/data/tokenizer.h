#pragma once

#include <flashgrad/tensor/tensor.h>

#include <optional>

#include "text.h"

namespace flashgrad::gpt {

namespace detail {
class BpeEncoder;
class TokenEncoder;
}  // namespace detail

/// A byte-level BPE, with tokens spelled as in GPT-2's vocab.json and merges.txt.
struct BpeVocabulary {
  std::vector<std::string> tokens;  ///< by id
  std::vector<std::string> merges;  ///< each is two tokens with a space between them, in order of priority
  /// Tokens that are found whole in the text, such as <|endoftext|>. One that `tokens` lacks is an error in a text.
  std::vector<std::string> added;

  /// Regular expressions that each cut the pieces of the one before into words. With none, GPT-2's rule serves.
  std::vector<std::string> splits{};
  bool prefix_space = false;  ///< each segment between added tokens starts with a space
  bool nfc = false;           ///< the text is first put in Unicode's form NFC
  bool whole_words = false;   ///< a word that is a token is taken without merging
  bool of_bytes = false;      ///< it was trained under --encoding bytes
  /// What `encode` puts before and after a text.
  std::optional<int64_t> first{};
  std::optional<int64_t> last{};
  /// The tokens that end a text, the usual one first. With none, any <|endoftext|> does.
  std::vector<int64_t> ends{};
  /// The files that all this was read from, by name. `export` writes them back, so clear them if you change it. A
  /// Tokenizer drops the paths that they hold.
  std::map<std::string, std::string> files{};
  /// Those of `added` that are found before the others, and before the text is normalised.
  std::vector<std::string> added_first{};
  /// The token for a byte that has none. If this is empty, such a byte is dropped.
  std::string unknown{};
  bool fuses_unknown = false;  ///< one `unknown` stands for a run of such bytes
  /// The first id after the BPE's own vocabulary. An added token from there on never stands for a byte or a word.
  std::optional<int64_t> additions_start{};
};

struct EncodeOptions {
  /// One character of the vocabulary, in UTF-8, that stands in for each character outside it. Without one, such a
  /// character is an error that names and counts them all.
  std::string replacement;
};

/// Turns text into token ids and back. It never changes, is cheap to copy, and may be shared among threads.
class Tokenizer {
 public:
  enum class Kind : unsigned char { characters, bytes, bpe };

  static constexpr int64_t max_characters = 65536;

  /// One token for each of the 256 bytes.
  Tokenizer();
  /// One token for each character of `text`, in the order of their code points; or, if it was read as bytes, the above.
  explicit Tokenizer(const Text& text);
  explicit Tokenizer(BpeVocabulary vocabulary);

  /// JSON, for a checkpoint's metadata.
  std::string serialize() const;
  static Tokenizer deserialize(std::string_view json);

  /// With new ids after the old ones for the characters of `text` that this one lacks. Bytes and BPE lack none.
  Tokenizer extended(const Text& text) const;

  /// A copy for a model of items or, with false, of a continuous text. Items end with the end-of-text token, which is
  /// appended to the vocabulary if it is missing. They also start with it, unless the tokenizer is a pretrained
  /// model's.
  Tokenizer for_items(bool items = true) const;

  bool is_for_items() const { return is_for_items_; }
  /// Whether an item has nothing before it but a BPE's `first`, as a pretrained model expects.
  bool keeps_items_as_given() const { return is_for_items_ && items_as_given_; }
  Kind kind() const { return kind_; }
  int64_t size() const;
  /// The unit of a loss: "character", "byte" or "token".
  const char* unit() const;
  /// Whether its text is bytes, which need not be UTF-8.
  bool reads_bytes() const;
  /// How to read a text for this tokenizer: as requested, except that for bytes "auto" means "bytes".
  std::string encoding_for(const std::string& requested) const;

  /// The characters of `text` that have no token, with their counts.
  std::map<char32_t, int64_t> unseen(const Text& text) const;

  /// The ids as a one-dimensional CPU tensor of the narrowest of uint8, uint16 and int32 that holds `size()` ids.
  Tensor encode(const Text& text, const EncodeOptions& options = {}) const;
  /// The ids of a short UTF-8 text, which is decoded as a file is. Messages call it `name`.
  std::vector<int64_t> encode(std::string_view text, const std::string& name = "the text") const;

  /// A token's bytes. Those of a BPE token may be part of a character.
  const std::string& token(int64_t id) const;
  /// Valid UTF-8, unless the model reads bytes: U+FFFD stands for bytes that form no character.
  std::string decode(std::span<const int64_t> ids) const;
  /// The token that ends a document or an item, if there is one.
  std::optional<int64_t> end_of_text() const { return end_; }
  /// Whether generation stops at this token. A BPE may have several such.
  bool is_end(int64_t id) const;
  /// The token that the model expects before every text, if there is one. `encode` adds only a BPE's `first`.
  std::optional<int64_t> start_of_text() const;
  /// Null unless the kind is `bpe`.
  const BpeVocabulary* bpe_vocabulary() const;

 private:
  friend class detail::TokenEncoder;

  explicit Tokenizer(std::u32string characters);

  Kind kind_ = Kind::bytes;
  std::shared_ptr<const std::u32string> characters_;  ///< by id
  std::shared_ptr<const std::vector<std::string>> tokens_;
  std::shared_ptr<const detail::BpeEncoder> bpe_;
  std::optional<int64_t> end_;
  bool is_for_items_ = false;
  bool items_as_given_ = false;
};

/// As in "'é' (U+00E9) 2 times, '✓' (U+2713) once (3 in all)", the commonest first, shortened if there are many.
std::string describe_characters(const std::map<char32_t, int64_t>& counts);

}  // namespace flashgrad::gpt
