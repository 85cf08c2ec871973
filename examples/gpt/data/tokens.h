// A text as token ids: one unbroken sequence, some parts of one, or items.
#pragma once

#include <optional>

#include "batches.h"

namespace flashgrad::gpt::detail {

/// The tokens that stand around each item. They are not stored with it.
struct ItemMarks {
  std::optional<int64_t> start;  ///< without one, an item's first token is given, and not predicted
  std::optional<int64_t> end;
  bool whole = false;  ///< whether training pads a row, rather than cut an item that the context holds
};

/// Some of a part's targets, which go in one row.
struct Piece {
  int64_t part = 0;
  int64_t from = 0;
  int64_t count = 0;
};

/// Ids in parts. No sequence that a model sees reaches from one part into another. Copies share the ids.
class Tokens {
 public:
  /// One unbroken text.
  explicit Tokens(const Tensor& ids);
  /// Part i is from bounds[i] up to bounds[i + 1].
  Tokens(Tensor ids, std::vector<int64_t> bounds);

  Tokens select(const std::vector<uint32_t>& parts) const;
  /// With all the parts that these were selected from.
  Tokens unselected() const;
  /// With each part as an item.
  Tokens as_items(const ItemMarks& marks) const;
  /// With each part as an item that has its marks in it, stays whole, and is learned only at these of the ids.
  Tokens as_dialogues(std::vector<bool> learned) const;

  bool has_answers() const { return learned_ != nullptr; }
  bool is_unbroken() const { return is_unbroken_; }
  bool are_items() const { return marks_.has_value(); }
  bool stay_whole() const { return marks_ && marks_->whole; }
  int64_t parts() const { return std::ssize(parts_); }
  /// Of all parts together, with each item's end.
  int64_t size() const { return size_; }

  /// The whole text, and where part i lies in it.
  const Tensor& ids() const { return ids_; }
  int64_t begin(int64_t i) const { return (*bounds_)[parts_[i]]; }
  int64_t end(int64_t i) const { return (*bounds_)[parts_[i] + 1]; }

  /// How many tokens of part i a model predicts: an item's own and its end, or otherwise all but the first.
  int64_t targets(int64_t i) const;
  /// Part i from its token `from` on, where any start of an item is token 0. The ids must suit `with_ids`.
  void read(int64_t i, int64_t from, std::span<int64_t> out) const;
  /// Whether that token of part i counts as a target, or is only given.
  bool is_learned(int64_t i, int64_t token) const { return !learned_ || (*learned_)[begin(i) + token]; }
  /// How many of the piece's targets count.
  int64_t learned(const Piece& piece) const;

 private:
  void count_tokens();

  Tensor ids_;
  std::shared_ptr<const std::vector<int64_t>> bounds_;
  std::vector<uint32_t> parts_;
  std::optional<ItemMarks> marks_;
  std::shared_ptr<const std::vector<bool>> learned_;  ///< beside the ids; null if all are
  int64_t size_ = 0;
  bool is_unbroken_ = false;
};

/// Calls `visit` with a span of the ids that `Tokenizer::encode` gave, in their own type.
template <class Visit>
auto with_ids(const Tensor& ids, Visit visit) {
  if (ids.dtype() == uint8) return visit(ids.span<const uint8_t>());
  if (ids.dtype() == uint16) return visit(ids.span<const uint16_t>());
  return visit(ids.span<const int32_t>());
}

/// Fills rows with pieces, one after another.
class RowWriter {
 public:
  RowWriter(int64_t rows, int64_t context);

  /// What the present row can still take.
  int64_t room() const { return context_ - size_ % context_; }
  bool is_full() const { return size_ == std::ssize(ids_); }
  /// Returns where in all the rows the piece starts. A target that is only given becomes `Batch::padding`.
  int64_t add(const Tokens& tokens, const Piece& piece);
  /// Fills the rest of a row that has been begun, with an item that means nothing, and whose targets are `target`.
  void pad_row(int64_t target);
  Batch finish(Device device) const;

 private:
  std::vector<int64_t> ids_;
  std::vector<int64_t> targets_;
  std::vector<int64_t> positions_;
  int64_t context_;
  int64_t size_ = 0;
  std::vector<int64_t> piece_;
};

}  // namespace flashgrad::gpt::detail
