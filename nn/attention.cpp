#include "attention.h"

#include "../kernels/check.h"

namespace flashgrad::nn {
namespace {

using detail::check;

/// Checks the sizes, and returns the width of all the key heads together.
int64_t key_width(const char* layer, int64_t width, int64_t heads, const AttentionLayerOptions& options) {
  const int64_t kv_heads = options.kv_heads.value_or(heads);
  check(width > 0 && heads > 0 && width % heads == 0, "{}: the heads must divide the width: {} heads, width {}", layer,
        heads, width);
  check(kv_heads > 0 && heads % kv_heads == 0, "{}: kv_heads must divide the heads: {} and {}", layer, kv_heads, heads);
  check(options.dropout >= 0 && options.dropout <= 1, "{}: dropout must be from 0 to 1, not {}", layer,
        options.dropout);
  return width / heads * kv_heads;
}

/// [batch, time, width] through `projection`, to [batch, time, heads, head_size].
Tensor project(const char* layer, const Linear& projection, const Tensor& x, int64_t heads) {
  const int64_t width = projection.weight.size(1);
  check(x.dim() == 3 && x.size(2) == width, "{}: an input must be [batch, time, {}], not {}", layer, width, x.shape());
  const int64_t size = width / heads;
  return unflatten(projection(x), 2, {projection.weight.size(0) / size, size});
}

AttentionOptions op_options(const AttentionLayerOptions& options, const Variant& variant, bool training) {
  return {.variant = variant, .causal = options.causal, .dropout = training ? options.dropout : 0};
}

}  // namespace

SelfAttention::SelfAttention(int64_t width, int64_t heads, const AttentionLayerOptions& options)
    : qkv(add("qkv",
              Linear(width, width + 2 * key_width("SelfAttention", width, heads, options), {.bias = options.bias}))),
      out(add("out", Linear(width, width, {.bias = options.bias}))),
      heads_(heads),
      options_(options) {}

Tensor SelfAttention::operator()(const Tensor& x, const Variant& variant) const {
  const Tensor packed = project("SelfAttention", qkv, x, heads_);
  return out(flatten(attention(packed, heads_, op_options(options_, variant, training())), 2));
}

CrossAttention::CrossAttention(int64_t width, int64_t heads, const AttentionLayerOptions& options)
    : query(add("query", Linear(width, width, {.bias = options.bias}))),
      key_value(add("key_value",
                    Linear(width, 2 * key_width("CrossAttention", width, heads, options), {.bias = options.bias}))),
      out(add("out", Linear(width, width, {.bias = options.bias}))),
      heads_(heads),
      options_(options) {}

Tensor CrossAttention::operator()(const Tensor& x, const Tensor& memory, const Variant& variant) const {
  const Tensor q = transpose(project("CrossAttention", query, x, heads_), 1, 2);
  const Tensor kv = transpose(project("CrossAttention", key_value, memory, heads_), 1, 2);
  const int64_t kv_heads = kv.size(1) / 2;
  const Tensor mixed =
      attention(q, slice(kv, 1, 0, kv_heads), slice(kv, 1, kv_heads), op_options(options_, variant, training()));
  return out(flatten(transpose(mixed, 1, 2), 2));
}

}  // namespace flashgrad::nn
