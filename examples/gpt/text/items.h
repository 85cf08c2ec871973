// --items: cutting a file into names, paragraphs or documents.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace flashgrad::gpt::detail {

inline constexpr const char* item_choices = "none|lines|paragraphs|files|separator:TEXT|jsonl:FIELD";

struct ItemRule {
  enum Kind : unsigned char { none, lines, paragraphs, files, separator, jsonl };

  ItemRule() = default;
  /// From what --items takes. Throws with the choices.
  explicit ItemRule(std::string_view text);

  Kind kind = none;
  std::string argument;
};

/// Takes one file in pieces that may end anywhere, and hands over its items, none of them blank.
class ItemSplitter {
 public:
  using Visitor = std::function<void(std::u32string_view)>;

  ItemSplitter(ItemRule rule, std::string file, bool is_bytes, Visitor visit);

  void add(std::u32string_view piece);
  void finish();

 private:
  void take(std::u32string_view chunk);
  void end_paragraph();
  std::u32string field_of(std::u32string_view line) const;
  std::u32string characters_of(std::string_view bytes) const;

  ItemRule rule_;
  std::string file_;
  bool is_bytes_;
  Visitor visit_;
  std::u32string delimiter_;  ///< between chunks; empty if the file is one
  std::u32string pending_;
  std::u32string paragraph_;
  int64_t chunks_ = 0;
};

/// In UTF-8, or as they are if the characters are bytes.
std::string bytes_of(std::u32string_view characters, bool is_bytes);
/// Checkpoints store these, so the function is part of their format.
int64_t item_hash(std::string_view bytes);

}  // namespace flashgrad::gpt::detail
