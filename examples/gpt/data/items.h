// --items: cutting a file into items, such as names, paragraphs or documents. Blank items are dropped, as are the blank
// lines before an item and the white space after it. A file's end also ends an item.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace flashgrad::gpt::detail {

inline constexpr const char* item_choices =
    "none|lines|paragraphs|files|separator:TEXT|exactly:TEXT|jsonl:FIELD|pairs:INPUT,ANSWER|chat";

struct ItemRule {
  enum Kind : unsigned char { none, lines, paragraphs, files, separator, exactly, jsonl, pairs, chat };

  ItemRule() = default;
  /// From what --items takes. Throws with the choices.
  explicit ItemRule(std::string_view text);

  /// Whether only the answers in its items are learned. dialogues.h reads these.
  bool has_answers() const { return kind == pairs || kind == chat; }
  /// Whether the files are tables or JSON Lines, rather than the text itself.
  bool reads_fields() const { return kind == jsonl || has_answers(); }
  /// The names of a pair's input and answer.
  std::array<std::string, 2> columns() const;

  Kind kind = none;
  std::string argument;  ///< after the colon; for `separator`, with escapes such as \n decoded
};

/// For runs that are stored in format 1 or 2, whose `separator:` means what `exactly:` does now.
std::string with_exact_separator(const std::string& items);

/// The longest item allowed, in characters. An item is held whole while it is encoded, so this is a 32nd of the memory.
int64_t longest_item_allowed();
/// Throws that `what`, as in "book.txt", is too long to be an item.
[[noreturn]] void refuse_long_item(const std::string& what, int64_t longest);

/// Takes one file in pieces that may end anywhere, and hands over its items, none of them blank.
class ItemSplitter {
 public:
  using Visitor = std::function<void(std::u32string_view)>;

  ItemSplitter(ItemRule rule, std::string file, bool is_bytes, Visitor visit, int64_t longest = longest_item_allowed());

  void add(std::u32string_view piece);
  void finish();
  /// While an item of lines is visited, its line's number.
  int64_t line() const { return chunks_; }

 private:
  /// Takes the chunks whose delimiter starts before the last `held_back` characters.
  void split(size_t held_back);
  /// Where the next chunk starts if `tail_` stands at `at`, and otherwise npos.
  size_t after_tail(size_t at) const;
  void take(std::u32string_view chunk);
  void end_paragraph();
  std::u32string field_of(std::u32string_view line) const;

  ItemRule rule_;
  std::string file_;
  bool is_bytes_;
  Visitor visit_;
  int64_t longest_;
  // The delimiter between chunks, in two parts. Both are empty if the file is one chunk.
  std::u32string head_;
  std::u32string tail_;    ///< blanks may stand before its line ends
  std::u32string margin_;  ///< line ends around the file, so that a separator's line is also found first and last
  std::u32string pending_;
  size_t searched_ = 0;  ///< of `pending_`
  std::u32string paragraph_;
  int64_t chunks_ = 0;
};

/// In UTF-8, or as they are if the characters are bytes.
std::string bytes_of(std::u32string_view characters, bool is_bytes);
std::u32string characters_of(std::string_view bytes, bool is_bytes);

/// For a line of its own: with \n for a line end, and \t for a tab if `tabs` says so.
std::string on_one_line(std::string_view text, bool tabs = true);

/// Separates the fields of a pair or a chat. It is not a Unicode code point, so the fields may hold any text.
inline constexpr char32_t field_end = 0x110001;
/// Splits at `field_end`. An item that is not a pair or a chat has one field.
std::vector<std::u32string_view> fields_of(std::u32string_view item);

/// Checkpoints store these, so the function is part of their format.
int64_t item_hash(std::string_view bytes);

}  // namespace flashgrad::gpt::detail
