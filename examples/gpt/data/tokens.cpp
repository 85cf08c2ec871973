#include "tokens.h"

#include <flashgrad/ops/creation.h>

#include <algorithm>
#include <numeric>

namespace flashgrad::gpt::detail {

Tokens::Tokens(const Tensor& ids) : Tokens(ids, {0, ids.numel()}) { is_unbroken_ = true; }

Tokens::Tokens(Tensor ids, std::vector<int64_t> bounds)
    : ids_(std::move(ids)),
      bounds_(std::make_shared<const std::vector<int64_t>>(std::move(bounds))),
      parts_(bounds_->size() - 1) {
  std::iota(parts_.begin(), parts_.end(), 0);
  count_tokens();
}

Tokens Tokens::select(const std::vector<uint32_t>& parts) const {
  Tokens selected = *this;
  selected.parts_ = parts;
  for (uint32_t& part : selected.parts_) part = parts_[part];
  selected.parts_.shrink_to_fit();
  selected.count_tokens();
  return selected;
}

Tokens Tokens::unselected() const {
  Tokens all = *this;
  all.parts_.resize(bounds_->size() - 1);
  std::iota(all.parts_.begin(), all.parts_.end(), 0);
  all.count_tokens();
  return all;
}

Tokens Tokens::as_items(const ItemDelimiters& delimiters) const {
  Tokens items = *this;
  items.delimiters_ = delimiters;
  items.count_tokens();
  return items;
}

Tokens Tokens::as_dialogues(std::vector<bool> learned) const {
  Tokens items = as_items({.whole = true});
  items.learned_ = std::make_shared<const std::vector<bool>>(std::move(learned));
  return items;
}

void Tokens::count_tokens() {
  size_ = 0;
  for (int64_t i = 0; i < parts(); ++i) size_ += delimiters_ ? targets(i) : end(i) - begin(i);
}

int64_t Tokens::targets(int64_t i) const {
  const ItemDelimiters delimiters = delimiters_.value_or(ItemDelimiters{});
  return std::max<int64_t>((delimiters.start ? 1 : 0) + end(i) - begin(i) + (delimiters.end ? 1 : 0) - 1, 0);
}

void Tokens::read(int64_t i, int64_t from, std::span<int64_t> out) const {
  const ItemDelimiters delimiters = delimiters_.value_or(ItemDelimiters{});
  int64_t place = begin(i) + from - (delimiters.start ? 1 : 0);
  with_ids(ids_, [&, first = begin(i), last = end(i) - 1](auto all) {
    for (int64_t& id : out) {
      id = place < first ? delimiters.start.value_or(0) : place > last ? delimiters.end.value_or(0) : all[place];
      ++place;
    }
  });
}

int64_t Tokens::learned(const Piece& piece) const {
  if (!learned_) return piece.count;
  const auto first = learned_->begin() + begin(piece.part) + piece.from + 1;
  return std::count(first, first + piece.count, true);
}

RowWriter::RowWriter(int64_t rows, int64_t context)
    : ids_(rows * context), targets_(rows * context), positions_(rows * context), context_(context) {}

int64_t RowWriter::add(const Tokens& tokens, const Piece& piece) {
  piece_.resize(piece.count + 1);
  tokens.read(piece.part, piece.from, piece_);
  for (int64_t i = 0; i < piece.count; ++i, ++size_) {
    ids_[size_] = piece_[i];
    targets_[size_] = tokens.is_learned(piece.part, piece.from + i + 1) ? piece_[i + 1] : Batch::padding;
    positions_[size_] = i;
  }
  return size_ - piece.count;
}

void RowWriter::pad_row(int64_t target) {
  for (int64_t i = 0; size_ % context_ != 0; ++i, ++size_) {
    targets_[size_] = target;
    positions_[size_] = i;
  }
}

Batch RowWriter::finish(Device device) const {
  const auto as_rows = [&](const std::vector<int64_t>& values) {
    return tensor(values, {-1, context_}, {.device = device});
  };
  return {as_rows(ids_), as_rows(targets_), as_rows(positions_)};
}

}  // namespace flashgrad::gpt::detail
