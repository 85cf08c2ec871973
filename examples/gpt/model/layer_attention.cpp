#include "layer_attention.h"

#include <flashgrad/autograd/fusion.h>
#include <flashgrad/ops/arithmetic.h>
#include <flashgrad/ops/creation.h>
#include <flashgrad/ops/in_place.h>
#include <flashgrad/ops/views.h>
#include <fmt/format.h>

#include <bit>

namespace flashgrad::gpt {
namespace {

Tensor appended(const Tensor& memory, const Tensor& values, int64_t start) {
  const Fusion off(false);  // so that the presets sample with no compiler
  Tensor all = narrow(memory, 2, 0, start + values.size(2));
  copy_(narrow(all, 2, start, values.size(2)), values);
  return all;
}

}  // namespace

detail::LayerPass detail::LayerPass::packed(int64_t context, const Tensor& positions) {
  const Tensor firsts = to(arange(positions.size(1), {.device = positions.device()}) - positions, int32);
  const auto mask = [firsts](const Position& p) { return p.key >= at(firsts, p.batch, p.query); };
  return {.context = context, .positions = positions, .within_items = {.mask = mask}};
}

Tensor AttentionInput::q() const { return transpose(narrow(qkv, 2, 0, heads), 1, 2); }
Tensor AttentionInput::new_k() const { return transpose(narrow(qkv, 2, heads, kv_heads()), 1, 2); }
Tensor AttentionInput::new_v() const { return transpose(narrow(qkv, 2, heads + kv_heads(), kv_heads()), 1, 2); }
Tensor AttentionInput::k() const { return with_cached(0, new_k()); }
Tensor AttentionInput::v() const { return with_cached(1, new_v()); }

/// At position 0 any memory will do that has the right form. After that it must be what the earlier tokens filled.
void AttentionInput::make_room(Tensor& memory, Shape shape, int time_dim, const Tensor& values) const {
  const bool has_rank = memory.defined() && memory.dim() == std::ssize(shape);
  shape[time_dim] = pass_.cache_grows && has_rank ? memory.size(time_dim) : pass_.context;
  const bool fits = has_rank && memory.shape() == shape && memory.device() == values.device();
  if (start() > 0 && !fits) {
    throw Error(fmt::format("Gpt: the cache was filled by another model, or not for a batch of {}", values.size(0)));
  }
  const int64_t needed = start() + values.size(2);
  if (fits && needed <= shape[time_dim] && (start() > 0 || memory.dtype() == values.dtype())) return;
  const Fusion off(false);
  const auto doubled = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(needed) + 1));
  shape[time_dim] = pass_.cache_grows ? std::min(doubled, pass_.context) : pass_.context;
  const Tensor old = std::exchange(memory, empty(shape, like(values)));
  if (start() > 0) copy_(narrow(memory, time_dim, 0, start()), narrow(old, time_dim, 0, start()));
}

Tensor AttentionInput::with_cached(int64_t index, const Tensor& values) const {
  if (!decoding()) return values;
  Tensor& both = *pass_.keys_and_values;
  make_room(both, {2, values.size(0), values.size(1), 0, values.size(3)}, 3, values);
  return appended(select(both, 0, index), values, start());
}

Tensor AttentionInput::remember(const std::string& name, const Tensor& values) const {
  if (values.dim() < 3 || values.size(2) != x.size(1)) {
    throw Error(fmt::format("remember: \"{}\" must be [batch, any, time, ...] with a time of {}, not {}", name,
                            x.size(1), to_string(values.shape())));
  }
  if (!decoding()) return values;
  make_room(state()[name], values.shape(), 2, values);
  return appended(state()[name], values, start());
}

void AttentionInput::set_map(const Tensor& weights) const {
  if (wants_map()) *pass_.map = weights;
}

Tensor join_heads(const Tensor& x) { return flatten(transpose(x, 1, 2), 2); }

Tensor LayerAttention::attend(const AttentionInput& in) const {
  if (in.wants_map()) in.set_map(attention_weights(in.q(), in.k(), in.options));
  if (in.decoding()) return join_heads(attention(in.q(), in.k(), in.v(), in.options));
  return flatten(attention(in.qkv, in.heads, in.options), 2);
}

}  // namespace flashgrad::gpt
