#include "variants.h"

#include <cmath>

#include "../kernels/check.h"
#include "../kernels/runtime/capture.h"

namespace flashgrad {
namespace {

template <class Join>
Variant combine(const Variant& a, const Variant& b, Join join) {
  Variant both = {a.score ? a.score : b.score};
  if (a.score && b.score) {
    both.score = [first = a.score, second = b.score](const Expr& s, const Position& p) {
      return second(first(s, p), p);
    };
  }
  if (a.mask && b.mask) {
    both.mask = [first = a.mask, second = b.mask, join](const Position& p) { return join(first(p), second(p)); };
  }
  return both;
}

}  // namespace

Variant operator&(const Variant& a, const Variant& b) {
  Variant both = combine(a, b, std::logical_and{});
  if (!both.mask) both.mask = a.mask ? a.mask : b.mask;
  return both;
}

Variant operator|(const Variant& a, const Variant& b) { return combine(a, b, std::logical_or{}); }

namespace variants {
namespace {

using detail::check;

/// Checks the exact shape, since a tensor that is too large would pass every index check but is still a mistake.
void check_fits(const char* variant, bool fits, const Tensor& tensor, const char* wanted, const Position& p) {
  check(fits, "{}: takes a tensor of {}, not {}; [batch, heads, queries, keys] is {}", variant, wanted, tensor.shape(),
        Shape(p.sizes));
}

/// A float mask may be an additive one, in which 0 keeps a key. The check needs the host, so it is skipped during graph
/// capture: the eager call before that has run it.
void check_not_additive(const char* variant, const Tensor& kept) {
  const detail::Capture* capture = detail::active_capture();
  if (!is_floating(kept.dtype()) || kept.numel() == 0 || (capture != nullptr && !capture->only_watches)) return;
  const std::vector<float> values = kept.to_vector();
  const auto [least, most] = std::minmax_element(values.begin(), values.end());
  check(*least >= 0 && *most > 0,
        "{}: the tensor {} looks like a mask that is added to the scores; pass `mask == 0`, which is true for the keys "
        "to keep, or give the mask to dense_bias",
        variant, kept.shape());
}

Variant first_keys(const char* variant, const Tensor& lengths) {
  check(lengths.dtype() != boolean,
        "{}: a tensor of one dimension holds each sequence's length, and cannot be bool; key_padding takes a mask as "
        "[batch, keys]",
        variant);
  return {.mask = [=](const Position& p) {
    check_fits(variant, lengths.shape() == Shape{p.sizes[0]}, lengths, "[batch] lengths", p);
    return p.key < at(lengths, p.batch);
  }};
}

}  // namespace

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

Variant prefix_lm(const Tensor& lengths) { return causal() | first_keys("prefix_lm", lengths); }

Variant documents(const Tensor& ids) {
  return {.mask = [=](const Position& p) {
    const bool shared = ids.shape() == Shape{p.sizes[3]};
    check_fits("documents", shared || ids.shape() == Shape{p.sizes[0], p.sizes[3]}, ids, "[keys] or [batch, keys]", p);
    const auto id = [&](const Expr& time) { return shared ? at(ids, time) : at(ids, p.batch, time); };
    return id(p.query) == id(p.key);
  }};
}

Variant key_padding(const Tensor& kept) {
  check_not_additive("key_padding", kept);
  if (kept.dim() == 1) return first_keys("key_padding", kept);
  return {.mask = [=](const Position& p) {
    check_fits("key_padding", kept.shape() == Shape{p.sizes[0], p.sizes[3]}, kept, "[batch] or [batch, keys]", p);
    return at(kept, p.batch, p.key);
  }};
}

Variant alibi(int64_t heads) {
  check(heads > 0, "alibi: the number of heads must be positive, not {}", heads);
  const double decay = -8 * std::log(2.0) / static_cast<double>(heads);
  return {.score = [=](const Expr& s, const Position& p) {
    check(p.sizes[1] == heads, "alibi: made for {}, but q has {} heads", heads, p.sizes[1]);
    return s - exp(decay * (p.head + 1)) * abs(p.query - p.key);
  }};
}

Variant alibi(const Tensor& slopes) {
  return {.score = [=](const Expr& s, const Position& p) {
    check_fits("alibi", slopes.shape() == Shape{p.sizes[1]}, slopes, "[heads]", p);
    return s - at(slopes, p.head) * abs(p.query - p.key);
  }};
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
    check_fits("relative_bias", table.size(0) == p.sizes[1], table, "[heads, 2 reach + 1]", p);
    return s + at(table, p.head, reach + clamp(p.key - p.query, -reach, reach));
  }};
}

Variant dense_bias(const Tensor& bias) {
  check(bias.dim() <= 4, "dense_bias: the bias may have 4 dimensions at most, not {}", bias.shape());
  const auto entry = [=](const Position& p) {
    const Expr position[] = {p.batch, p.head, p.row, p.key};
    std::vector<Expr> index;
    for (int dim = 4 - bias.dim(); dim < 4; ++dim) {
      const int64_t size = bias.size(dim - 4);
      check_fits("dense_bias", size == 1 || size == p.sizes[dim], bias, "a shape that broadcasts to the scores", p);
      index.push_back(size == p.sizes[dim] ? position[dim] : 0);
    }
    return at(bias, index);
  };
  if (bias.dtype() == boolean) return {.mask = entry};
  return {.score = [=](const Expr& s, const Position& p) { return s + entry(p); }};
}

}  // namespace variants
}  // namespace flashgrad
