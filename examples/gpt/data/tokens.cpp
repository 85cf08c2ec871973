#include "tokens.h"

#include <flashgrad/ops/creation.h>
#include <flashgrad/ops/views.h>

#include <numeric>

namespace flashgrad::gpt::detail {

Passages::Passages(const Tensor& tokens) : Passages({tokens, {0, tokens.numel()}}, std::nullopt) {
  is_unbroken_ = true;
}

Passages::Passages(std::shared_ptr<const EncodedParts> text, std::vector<uint32_t> parts,
                   std::optional<ItemMarks> marks)
    : text_(std::move(text)), parts_(std::move(parts)), marks_(marks) {
  add_up();
}

Passages::Passages(EncodedParts text, std::optional<ItemMarks> marks)
    : text_(std::make_shared<const EncodedParts>(std::move(text))), parts_(text_->bounds.size() - 1), marks_(marks) {
  std::iota(parts_.begin(), parts_.end(), 0);
  add_up();
}

void Passages::add_up() {
  for (int64_t i = 0; i < count(); ++i) size_ += marks_ ? targets(i) : end(i) - begin(i);
}

int64_t Passages::targets(int64_t i) const {
  const int64_t own = end(i) - begin(i);
  const ItemMarks marks = marks_.value_or(ItemMarks{});
  return std::max<int64_t>((marks.start ? 1 : 0) + own + (marks.end ? 1 : 0) - 1, 0);
}

void Passages::read(int64_t i, int64_t from, std::span<int64_t> ids) const {
  const ItemMarks marks = marks_.value_or(ItemMarks{});
  int64_t place = begin(i) + from - (marks.start ? 1 : 0);
  with_ids(tokens(), [&, first = begin(i), last = end(i) - 1](auto all) {
    for (int64_t& id : ids) {
      id = place < first ? marks.start.value_or(0) : place > last ? marks.end.value_or(0) : all[place];
      ++place;
    }
  });
}

RowWriter::RowWriter(int64_t rows, int64_t context)
    : context_(context), capacity_(rows * context), values_(3 * capacity_) {}

int64_t RowWriter::add(const Passages& passages, const Piece& piece) {
  piece_.resize(piece.count + 1);
  passages.read(piece.passage, piece.from, piece_);
  for (int64_t i = 0; i < piece.count; ++i, ++size_) {
    values_[size_] = piece_[i];
    values_[capacity_ + size_] = piece_[i + 1];
    values_[2 * capacity_ + size_] = i;
  }
  return size_ - piece.count;
}

void RowWriter::pad_row(int64_t target) {
  for (int64_t i = 0; size_ % context_ != 0; ++i, ++size_) {
    values_[capacity_ + size_] = target;
    values_[2 * capacity_ + size_] = i;
  }
}

Tensor RowWriter::finish(Device device) const { return tensor(values_, {3, -1, context_}, {.device = device}); }

}  // namespace flashgrad::gpt::detail
