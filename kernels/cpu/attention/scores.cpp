#include "scores.h"

#include <numeric>

#include "../lanes.h"

namespace flashgrad::detail::cpu {
namespace {

Interval between(int64_t first, int64_t last) { return {static_cast<double>(first), static_cast<double>(last)}; }

/// A masked position has no gradient, and its slope may be NaN.
template <class T>
T chain(T gradient, T slope) {
  return gradient == 0 ? T(0) : gradient * slope;
}

}  // namespace

template <class T>
Scorer<T>::Scorer(const AttentionArgs& args, int64_t width) : args_(args), variant_(args.variant), width_(width) {
  if (variant_ == nullptr) return;
  const std::vector spreads = {Spread::uniform, Spread::uniform, Spread::by_column, Spread::by_row, Spread::full};
  evaluator_.emplace(variant_->program, spreads, tile_keys * width);
  if (variant_->mask != no_value) mask_bounds_.emplace(variant_->program, std::vector{variant_->mask}, true);
}

template <class T>
int64_t Scorer<T>::set_queries(const QueryBlock& block) {
  const int64_t keys = args_.k.shape[2];
  block_ = block;
  std::iota(queries_.begin(), queries_.begin() + width_, block.first_row + keys - args_.q.shape[2]);
  if (evaluator_) {
    evaluator_->set_input(batch_input, &block_.batch);
    evaluator_->set_input(head_input, &block_.head);
    evaluator_->set_input(query_input, queries_.data());
  }
  return args_.causal ? std::max<int64_t>(queries_[0] + block.rows, 0) : keys;
}

template <class T>
bool Scorer<T>::set_keys(int64_t first, int64_t count) {
  Coverage coverage = Coverage::full;
  if (mask_bounds_) {
    const Interval inputs[] = {between(block_.batch, block_.batch), between(block_.head, block_.head),
                               between(queries_[0], queries_[block_.rows - 1]), between(first, first + count - 1)};
    mask_bounds_->compute(inputs);
    coverage = coverage_of((*mask_bounds_)[variant_->mask]);
    if (coverage == Coverage::empty) return false;
  }
  key_count_ = count;
  std::iota(keys_.begin(), keys_.end(), first);
  if (evaluator_) {
    evaluator_->set_tile(count, width_);
    evaluator_->set_input(key_input, keys_.data());
  }
  mask_ = coverage == Coverage::partial ? evaluator_->get<int64_t>(variant_->mask) : nullptr;
  return mask_ == nullptr || std::any_of(mask_, mask_ + count * width_, [](int64_t kept) { return kept != 0; });
}

template <class T>
void Scorer<T>::score(T* scores, const T* products) {
  const int64_t count = key_count_ * width_;
  const T masked = -math::infinity<T>();
  const T* changed = products;
  if (variant_ != nullptr && variant_->score != no_value) {
    evaluator_->set_input(score_input, products);
    changed = evaluator_->get<T>(variant_->score);
  }
  if (changed != scores) std::copy_n(changed, count, scores);
  if (const int64_t* mask = mask_) {
    for (int64_t i = 0; i < count; ++i) scores[i] = mask[i] != 0 ? scores[i] : masked;
  }
  if (!args_.causal) return;
  for (int64_t key = std::max<int64_t>(queries_[0] - keys_[0] + 1, 0); key < key_count_; ++key) {
    T* row = scores + key * width_;
    for_lanes<T>(std::min(keys_[key] - queries_[0], width_),
                 [&](int64_t at, auto n) { Lanes<T>::broadcast(masked).store(row + at, n); });
  }
}

template <class T>
void Scorer<T>::pull_back(T* gradient, const std::vector<T*>& gradients) {
  if (variant_ == nullptr || variant_->score == no_value) return;
  for (const ReadGradient& read : variant_->read_gradients) add_read_gradient(read, gradient, gradients[read.slot]);
  if (variant_->program.is_literal(variant_->slope, 1)) return;
  const T* slopes = evaluator_->get<T>(variant_->slope);
  const int64_t count = key_count_ * width_;
  for (int64_t i = 0; i < count; ++i) gradient[i] = chain(gradient[i], slopes[i]);
}

// Terms that share an address are summed within the tile first, which is faster and loses fewer digits.
template <class T>
void Scorer<T>::add_read_gradient(const ReadGradient& read, const T* gradient, T* sums) {
  const Spread spread = evaluator_->spread(read.offset);
  const auto* offsets = evaluator_->get<int64_t>(read.offset, spread);
  const T* slopes = evaluator_->get<T>(read.slope);
  const int64_t columns = block_.rows;

  std::array<T, tile_keys + max_tile_queries> lines{};
  for (int64_t key = 0; key < key_count_; ++key) {
    const int64_t at = key * width_;
    const auto term = [&](int64_t column) { return chain(gradient[at + column], slopes[at + column]); };
    if (spread == Spread::full) {
      for (int64_t column = 0; column < columns; ++column) sums[offsets[at + column]] += term(column);
    } else if (spread == Spread::by_row) {
      T sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t column = 0; column < columns; ++column) sum += term(column);
      sums[offsets[key]] += sum;
    } else {
      T* line = lines.data() + (spread == Spread::by_diagonal ? key_count_ - 1 - key : 0);
      for (int64_t column = 0; column < columns; ++column) line[column] += term(column);
    }
  }
  if (spread == Spread::uniform) sums[offsets[0]] += std::accumulate(lines.begin(), lines.end(), T(0));
  if (spread == Spread::by_column || spread == Spread::by_diagonal) {
    const int64_t count = spread == Spread::by_column ? columns : key_count_ + columns - 1;
    for (int64_t i = 0; i < count; ++i) sums[offsets[i]] += lines[i];
  }
}

template <class T>
void Scorer<T>::dropout_factors(T* factors) const {
  const Dropout dropout = args_.dropout;
  const DropoutStream stream(dropout.key.get(), block_.batch * args_.q.shape[1] + block_.head);
  const auto scale = static_cast<T>(dropout.scale);
  const auto first_row = static_cast<uint32_t>(block_.first_row);
  const auto width = static_cast<uint32_t>(width_);

  // One random draw serves two keys and two rows, each pair 8 apart. Each row repeats the draw, so that lanes need no
  // shuffle.
  for (int64_t key = 0; key < key_count_; ++key) {
    if ((key & 8) != 0) continue;
    const auto position = static_cast<uint32_t>(keys_[key]);
    T* near = factors + key * width;
    T* far = near + int64_t{8} * width;
    for (uint32_t i = 0; i < width; ++i) {
      const DropoutBits bits = stream.score_group((first_row + i) & ~8U, position);
      const uint32_t pair = (i & 8) == 0 ? bits.word[0] : bits.word[1];
      near[i] = dropout.keeps(pair & 0xFFFFU) ? scale : T(0);
      far[i] = dropout.keeps(pair >> 16) ? scale : T(0);
    }
  }
}

template class Scorer<float>;
template class Scorer<double>;

}  // namespace flashgrad::detail::cpu
