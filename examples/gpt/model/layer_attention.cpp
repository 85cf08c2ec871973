// Pass and AttentionInput: an attention layer's mask, keys and values, and the KV cache.
#include <flashgrad/flashgrad.h>

#include <bit>

#include "../attention_registry.h"
#include "../util/strings.h"

namespace flashgrad::gpt {

void KvCache::reserve(int64_t tokens) {
  if (tokens > capacity) capacity = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(tokens) + 1));
}

Pass::Pass(const ModelConfig& config, const Tensor& ids, const Tensor& positions, KvCache* cache)
    : ids(ids),
      positions(positions),
      start_(cache != nullptr ? cache->length : 0),
      context_(config.context),
      cache_(cache) {
  if (ids.dim() != 2 || ids.numel() == 0)
    throw Error("Gpt: ids must be [batch, time] and not empty, but are " + to_string(ids.shape()));
  if (start_ + ids.size(1) > context_)
    fail("Gpt: {} tokens, {} of them cached, do not fit a context of {}", start_ + ids.size(1), start_, context_);
  if (cache != nullptr) {
    if (grad_enabled()) throw Error("Gpt: no gradient passes through a cache, so use it under NoGrad");
    if (start_ == 0) cache->states.clear();
    cache->reserve(start_ + ids.size(1));
    if (ids.size(1) == 1) {
      const Fusion off(false);
      new_position_ = cache->position.defined() ? cache->position : full({1}, start_, {int64, ids.device()});
    }
  }
  if (!positions.defined()) return;
  // The document mask comes from the positions. The ids could not give it: a chat holds the end token many times.
  const Tensor item_starts = to(arange(positions.size(1), {.device = positions.device()}) - positions, int32);
  within_items_.mask = [item_starts](const Position& p) { return p.key >= at(item_starts, p.batch, p.query); };
}

int64_t Pass::start() const {
  if (decoding() && cache_->position.defined()) needs_host("start");
  return start_;
}

Tensor Pass::token_positions() const {
  if (positions.defined()) return positions;
  return new_position_.defined() ? new_position_ : arange(start_, start_ + ids.size(1), 1, {.device = ids.device()});
}

Pass Pass::for_next_attention(int64_t layer) const {
  Pass next = *this;
  next.layer_ = layer;
  if (cache_ == nullptr) return next;
  next.slot_ = (*attended_)++;
  if (start_ > 0 && cache_->layers.size() <= next.slot_) throw Error("Gpt: the cache was filled by another model");
  cache_->layers.resize(std::max(cache_->layers.size(), *attended_));
  cache_->states.resize(cache_->layers.size());
  return next;
}

void Pass::finish() const {
  if (cache_ == nullptr) return;
  if (start_ > 0 && cache_->layers.size() != *attended_) throw Error("Gpt: the cache was filled by another model");
  cache_->layers.resize(*attended_);
  cache_->length = start_ + ids.size(1);
}

// At position 0 the buffer may be replaced. Later it holds the earlier tokens, so its shape and device must match.
void Pass::grow(Tensor& memory, Shape shape, int time_dim, const Tensor& values) const {
  const bool has_rank = memory.defined() && memory.dim() == std::ssize(shape);
  if (has_rank) shape[time_dim] = memory.size(time_dim);
  const bool fits = has_rank && memory.shape() == shape && memory.device() == values.device();
  if (start_ > 0 && !fits) fail("Gpt: the cache was filled by another model, or not for a batch of {}", values.size(0));
  const int64_t capacity = std::min(cache_->capacity, context_);
  if (fits && capacity <= shape[time_dim] && (start_ > 0 || memory.dtype() == values.dtype())) return;
  const Fusion off(false);  // so that sampling needs no JIT compile
  shape[time_dim] = capacity;
  const Tensor old = std::exchange(memory, empty(shape, like(values)));
  if (start_ > 0) copy_(narrow(memory, time_dim, 0, start_), narrow(old, time_dim, 0, start_));
}

Tensor Pass::append(const Tensor& memory, const Tensor& values, int time_dim) const {
  const Fusion off(false);
  copy_(narrow(memory, time_dim, start(), ids.size(1)), values);
  return narrow(memory, time_dim, 0, start_ + ids.size(1));
}

Tensor Pass::remember(const std::string& name, const Tensor& values, int time_dim) const {
  if (!decoding()) return values;
  return extend(cache_->remembered[fmt::format("{} {}", name, (*remembered_)++)], name, values, time_dim);
}

Tensor Pass::extend(Tensor& memory, const std::string& name, const Tensor& values, int time_dim) const {
  if (time_dim < 0 || values.dim() <= time_dim || values.size(time_dim) != ids.size(1))
    fail("remember: \"{}\" must have a time of {} in dimension {}, but is {}", name, ids.size(1), time_dim,
         to_string(values.shape()));
  grow(memory, values.shape(), time_dim, values);
  return append(memory, values, time_dim);
}

Tensor AttentionInput::remember(const std::string& name, const Tensor& values) const {
  return decoding() ? pass_.extend(state()[name], name, values, 2) : values;
}

Tensor AttentionInput::q() const { return transpose(narrow(qkv, 2, 0, heads), 1, 2); }
Tensor AttentionInput::new_k() const { return transpose(narrow(qkv, 2, heads, kv_heads()), 1, 2); }
Tensor AttentionInput::new_v() const { return transpose(narrow(qkv, 2, heads + kv_heads(), kv_heads()), 1, 2); }
Tensor AttentionInput::k() const { return with_cached(0, new_k()); }
Tensor AttentionInput::v() const { return with_cached(1, new_v()); }

const Tensor& AttentionInput::cache() const {
  Tensor& keys_and_values = pass_.cache_->layers[pass_.slot_];
  pass_.grow(keys_and_values, {2, qkv.size(0), kv_heads(), 0, qkv.size(3)}, 3, qkv);
  return keys_and_values;
}

Tensor AttentionInput::with_cached(int64_t index, const Tensor& values) const {
  return decoding() ? pass_.append(select(cache(), 0, index), values, 2) : values;
}

Tensor AttentionInput::attend_with_cache(const std::optional<RotaryOptions>& rope) const {
  return flatten(cached_attention(qkv, heads, cache(), pass_.new_position_, options, rope), 2);
}

bool AttentionInput::has_state() const { return !pass_.cache_->states[pass_.slot_].empty(); }

StateDict& AttentionInput::state() const {
  if (!decoding()) return scratch_;
  if (pass_.cache_->position.defined()) needs_host("state");
  return pass_.cache_->states[pass_.slot_];
}

void AttentionInput::set_map(const Tensor& weights) const {
  if (wants_map()) (*pass_.maps_)[pass_.layer_] = weights;
}

Tensor join_heads(const Tensor& x) { return flatten(transpose(x, 1, 2), 2); }

Tensor LayerAttention::attend(const AttentionInput& in) const {
  if (in.wants_map()) in.set_map(attention_weights(in.q(), in.k(), in.options));
  // A layer with a state skips the one-token kernel: it is never in a CUDA graph, and its variant may index a tensor
  // that is only as long as the keys so far.
  if (in.decoding() && in.qkv.size(1) == 1 && !in.has_state()) return in.attend_with_cache();
  if (in.decoding()) return join_heads(attention(in.q(), in.k(), in.v(), in.options));
  return flatten(attention(in.qkv, in.heads, in.options), 2);
}

}  // namespace flashgrad::gpt
