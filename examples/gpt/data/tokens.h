// A text as token ids: one continuous stream, some parts of one, or items.
#pragma once

#include <optional>

#include "batches.h"

namespace flashgrad::gpt::detail {

/// The start and end tokens around each item. They are added on reading, and not stored.
struct ItemDelimiters {
  std::optional<int64_t> start;  ///< without one, an item's first token is given, and not predicted
  std::optional<int64_t> end;
  bool whole = false;  ///< if true, training pads a row instead of splitting an item across two
};

/// A range of one part's targets, which goes into one row of a batch.
struct Piece {
  int64_t part = 0;
  int64_t from = 0;
  int64_t count = 0;
};

/// Token ids, divided into parts. No sequence crosses from one part into another. Copies share the ids.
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
  Tokens as_items(const ItemDelimiters& delimiters) const;
  /// With each part as a pair or a chat, which has its special tokens and is never split. `learned` is the loss mask.
  Tokens as_dialogues(std::vector<bool> learned) const;

  bool has_answers() const { return learned_ != nullptr; }
  bool is_unbroken() const { return is_unbroken_; }
  bool are_items() const { return delimiters_.has_value(); }
  bool stay_whole() const { return delimiters_ && delimiters_->whole; }
  int64_t parts() const { return std::ssize(parts_); }
  /// The tokens in all parts, counting each item's end token.
  int64_t size() const { return size_; }

  /// The whole text, and where part i lies in it.
  const Tensor& ids() const { return ids_; }
  int64_t begin(int64_t i) const { return (*bounds_)[parts_[i]]; }
  int64_t end(int64_t i) const { return (*bounds_)[parts_[i] + 1]; }

  /// How many tokens of part i a model predicts: an item's own and its end, or otherwise all but the first.
  int64_t targets(int64_t i) const;
  /// Part i from its token `from` on, where any start of an item is token 0. The ids must suit `with_ids`.
  void read(int64_t i, int64_t from, std::span<int64_t> out) const;
  /// Whether that token of part i counts in the loss.
  bool is_learned(int64_t i, int64_t token) const { return !learned_ || (*learned_)[begin(i) + token]; }
  /// How many of the piece's targets count.
  int64_t learned(const Piece& piece) const;

 private:
  void count_tokens();

  Tensor ids_;
  std::shared_ptr<const std::vector<int64_t>> bounds_;
  std::vector<uint32_t> parts_;
  std::optional<ItemDelimiters> delimiters_;
  std::shared_ptr<const std::vector<bool>> learned_;  ///< the loss mask, one per id; null if all count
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

/// Packs pieces into the rows of a batch, one after another.
class RowWriter {
 public:
  RowWriter(int64_t rows, int64_t context);

  /// The tokens that still fit in the current row.
  int64_t space() const { return context_ - size_ % context_; }
  bool is_full() const { return size_ == std::ssize(ids_); }
  /// Returns the piece's flat offset in the batch. A target outside the loss mask becomes `Batch::padding`.
  int64_t add(const Tokens& tokens, const Piece& piece);
  /// Pads a partly filled row with a dummy item, whose targets are `target`.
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
