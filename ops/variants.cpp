#include "variants.h"

#include <cmath>

#include "../kernels/check.h"

namespace flashgrad::variants {

using detail::check;

Variant causal() {
  return {.mask = [](const Position& p) { return p.key <= p.query; }};
}

Variant sliding_window(int64_t size) {
  check(size > 0, "sliding_window: the size must be positive, not {}", size);
  return {.mask = [=](const Position& p) { return p.query - p.key >= 0 && p.query - p.key < size; }};
}

Variant prefix_lm(int64_t length) {
  check(length >= 0, "prefix_lm: the length must not be negative, not {}", length);
  return causal() | Variant{.mask = [=](const Position& p) { return p.key < length; }};
}

Variant prefix_lm(const Tensor& lengths) {
  check(lengths.dim() == 1, "prefix_lm: the lengths must be [batch], not {}", lengths.shape());
  return causal() | key_padding(lengths);
}

Variant documents(const Tensor& ids) {
  check(ids.dim() == 1 || ids.dim() == 2, "documents: the ids must be [keys] or [batch, keys], not {}", ids.shape());
  return {.mask = [=](const Position& p) {
    const auto id = [&](const Expr& time) { return ids.dim() == 1 ? at(ids, time) : at(ids, p.batch, time); };
    return id(p.query) == id(p.key);
  }};
}

Variant key_padding(const Tensor& kept) {
  if (kept.dim() == 1) return {.mask = [=](const Position& p) { return p.key < at(kept, p.batch); }};
  check(kept.dim() == 2, "key_padding: takes lengths [batch] or flags [batch, keys], not {}", kept.shape());
  return {.mask = [=](const Position& p) { return at(kept, p.batch, p.key); }};
}

Variant alibi(int64_t heads) {
  check(heads > 0, "alibi: the number of heads must be positive, not {}", heads);
  const double decay = -8 * std::log(2.0) / static_cast<double>(heads);
  return {
      .score = [=](const Expr& s, const Position& p) { return s - exp(decay * (p.head + 1)) * abs(p.query - p.key); }};
}

Variant alibi(const Tensor& slopes) {
  check(slopes.dim() == 1, "alibi: the slopes must be [heads], not {}", slopes.shape());
  return {.score = [=](const Expr& s, const Position& p) { return s - at(slopes, p.head) * abs(p.query - p.key); }};
}

Variant soft_cap(double cap) {
  check(cap > 0 && std::isfinite(cap), "soft_cap: the cap must be positive and finite, not {}", cap);
  return {.score = [=](const Expr& s, const Position&) { return cap * tanh(s * (1 / cap)); }};
}

Variant relative_bias(const Tensor& table) {
  check(table.dim() == 2 && table.size(1) % 2 == 1, "relative_bias: the table must be [heads, 2 reach + 1], not {}",
        table.shape());
  const int64_t reach = table.size(1) / 2;
  return {.score = [=](const Expr& s, const Position& p) {
    return s + at(table, p.head, reach + clamp(p.key - p.query, -reach, reach));
  }};
}

Variant dense_bias(const Tensor& bias) {
  check(bias.dim() <= 4, "dense_bias: the bias must broadcast to [batch, heads, queries, keys], not {}", bias.shape());
  return {.score = [=](const Expr& s, const Position& p) {
    std::vector<Expr> index = {p.batch, p.head, p.row, p.key};
    index.erase(index.begin(), index.end() - bias.dim());
    for (int dim = 0; dim < bias.dim(); ++dim) {
      if (bias.size(dim) == 1) index[dim] = 0;
    }
    return s + at(bias, index);
  }};
}

}  // namespace flashgrad::variants
