// The tokens that a run learns or validates on: one unbroken text, blocks of one, or items.
#pragma once

#include "token_encoder.h"

namespace flashgrad::gpt::detail {

/// The tokens that stand around each item. They are not stored with it.
struct ItemMarks {
  std::optional<int64_t> start;  ///< without one, an item's first token is given, and not predicted
  std::optional<int64_t> end;
  bool whole = false;  ///< whether training pads a row, rather than cut an item that the context holds
};

/// Some parts of an encoded text, which copies share. No window reaches from one into another.
class Passages {
 public:
  /// One unbroken text, on any device.
  explicit Passages(const Tensor& tokens);
  /// `parts` are those of `text` to take, and `marks` make them items.
  Passages(std::shared_ptr<const EncodedParts> text, std::vector<uint32_t> parts, std::optional<ItemMarks> marks = {});
  /// All parts.
  Passages(EncodedParts text, std::optional<ItemMarks> marks);

  bool is_unbroken() const { return is_unbroken_; }
  bool are_items() const { return marks_.has_value(); }
  int64_t count() const { return std::ssize(parts_); }
  bool stay_whole() const { return marks_ && marks_->whole; }
  /// Of all together, with each item's end.
  int64_t size() const { return size_; }

  /// The whole text, and where passage i lies in it.
  const Tensor& tokens() const { return text_->tokens; }
  int64_t begin(int64_t i) const { return text_->bounds[parts_[i]]; }
  int64_t end(int64_t i) const { return text_->bounds[parts_[i] + 1]; }

  /// How many tokens of passage i a model predicts: an item's own and its end, or all of a block's but the first.
  int64_t targets(int64_t i) const;
  /// Passage i from its token `from` on, where any start of an item is token 0.
  void read(int64_t i, int64_t from, std::span<int64_t> ids) const;

 private:
  void add_up();

  std::shared_ptr<const EncodedParts> text_;
  std::vector<uint32_t> parts_;
  std::optional<ItemMarks> marks_;
  int64_t size_ = 0;
  bool is_unbroken_ = false;
};

/// Calls `visit` with a span of the ids that `Tokenizer::encode` gave, in their own type.
template <class Visit>
auto with_ids(const Tensor& tokens, Visit visit) {
  if (tokens.dtype() == uint8) return visit(tokens.span<const uint8_t>());
  if (tokens.dtype() == uint16) return visit(tokens.span<const uint16_t>());
  return visit(tokens.span<const int32_t>());
}

/// Some of a passage's targets, which go in one row.
struct Piece {
  int64_t passage;
  int64_t from;
  int64_t count;
};

/// Fills rows with pieces, one after another.
class RowWriter {
 public:
  RowWriter(int64_t rows, int64_t context);

  /// What the present row can still take.
  int64_t room() const { return context_ - size_ % context_; }
  bool is_full() const { return size_ == capacity_; }
  /// Returns where in all the rows the piece starts.
  int64_t add(const Passages& passages, const Piece& piece);
  /// Fills the rest of a row that has been begun, with an item that means nothing, and whose targets are `target`.
  void pad_row(int64_t target = 0);
  /// [3, rows, context]: the ids, their targets, and their positions in their pieces.
  Tensor finish(Device device) const;

 private:
  int64_t context_;
  int64_t capacity_;
  int64_t size_ = 0;
  std::vector<int64_t> values_;
  std::vector<int64_t> piece_;
};

}  // namespace flashgrad::gpt::detail
