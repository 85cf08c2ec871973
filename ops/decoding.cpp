#include "decoding.h"

#include <cfloat>
#include <cmath>

#include "in_place.h"
#include "joining.h"
#include "rotary_table.h"
#include "support.h"
#include "tracing.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

void check_cached_attention(const Tensor& qkv, int64_t heads, const Tensor& cache, const Tensor& position,
                            const std::optional<RotaryOptions>& rotary) {
  constexpr const char* op = "cached_attention";
  check_floating(op, qkv);
  check_floating(op, cache);
  check_same_device(op, {qkv, cache, position});
  check(!needs_grad({qkv, cache}), "{}: it has no gradient, so call it under NoGrad", op);
  const int64_t kv_heads = qkv.dim() == 4 ? (qkv.size(2) - heads) / 2 : 0;
  check(kv_heads > 0 && heads > 0 && heads % kv_heads == 0 && qkv.size(1) == 1 && qkv.size(2) == heads + 2 * kv_heads,
        "{}: qkv must be [batch, 1, heads + 2 kv_heads, size], where kv_heads divides heads: {} with {} heads", op,
        qkv.shape(), heads);
  check(qkv.size(3) >= 1 && qkv.size(3) <= max_head_size, "{}: head sizes must be from 1 to {}: qkv {}", op,
        max_head_size, qkv.shape());
  check(cache.dim() == 5 && cache.shape() == Shape{2, qkv.size(0), kv_heads, cache.size(3), qkv.size(3)} &&
            cache.size(3) > 0,
        "{}: the cache must be [2, batch, kv_heads, capacity, size]: {} for qkv {} with {} heads", op, cache.shape(),
        qkv.shape(), heads);
  check_distinct_elements(op, cache);
  check(position.defined() && position.numel() == 1, "{}: the position must be a tensor of one integer", op);
  if (!rotary) return;
  check(rotary->offset == 0 && !rotary->heads && !rotary->positions.defined(),
        "{}: it rotates the query and the key to its own position, so `rotary` takes no offset, heads or positions",
        op);
  check_rotary(qkv, *rotary);
}

int64_t read_position(const Tensor& position, const Tensor& cache) {
  const auto value = position.item<int64_t>();
  check(value >= 0 && value < cache.size(3), "cached_attention: index {} is out of range for size {}", value,
        cache.size(3));
  return value;
}

Tensor composed_cached_attention(Tensor qkv, int64_t heads, const Tensor& cache, int64_t position,
                                 const AttentionOptions& options, std::optional<RotaryOptions> rope) {
  const int64_t kv_heads = cache.size(2);
  if (rope) {
    rope->offset = position;
    rope->heads = heads + kv_heads;
    qkv = rotary(qkv, *rope);
  }
  const Tensors given = split(transpose(qkv, 1, 2), {heads, kv_heads, kv_heads}, 1);
  const Tensors cached = unbind(narrow(cache, 3, 0, position + 1), 0);
  for (const int i : {0, 1}) copy_(narrow(cached[i], 2, position, 1), given[1 + i]);
  return transpose(attention(given[0], cached[0], cached[1], options), 1, 2);
}

/// Some heads of [batch, 1, heads, size], as the kernels take them: [batch, count, 1, size].
View heads_of_token(const View& x, int64_t first, int64_t count) {
  return {x.as<char>() + first * x.strides[2] * element_size(x.dtype),
          x.dtype,
          {x.shape[0], count, 1, x.shape[3]},
          {x.strides[0], x.strides[2], x.strides[1], 1}};
}

/// The keys or the values.
View half_of_cache(const View& cache, int64_t half) {
  return {sliced(cache, half, 1).data, cache.dtype, cache.shape.sub(1, 5), cache.strides.sub(1, 5)};
}

}  // namespace

Tensor cached_attention(const Tensor& qkv, int64_t heads, const Tensor& cache, const Tensor& position,
                        const AttentionOptions& options, const std::optional<RotaryOptions>& rotary) {
  FG_OP;
  check_cached_attention(qkv, heads, cache, position, rotary);
  const Tensor place = as_index("cached_attention", position);
  const int64_t batch = qkv.size(0), kv_heads = cache.size(2), capacity = cache.size(3), size = qkv.size(3);
  const DType dtype = cache.dtype();
  const Device device = cache.device();

  bool has_kernel = batch > 0 && options.dropout == 0 && options.kernel == AttentionKernel::automatic &&
                    qkv.dtype() == dtype && autocast_dtype(qkv) == dtype && cache.strides().back() == 1;
  std::optional<VariantAndTensors> bound;
  if (has_kernel && has_variant(options)) {
    // Nothing is replayed on the CPU, so there a variant is simply told the true number of keys.
    if (device == Device::cuda)
      bound = bind_variant_for_any_position(options, {batch, heads, 1, capacity}, wide(dtype), device);
    has_kernel = bound.has_value();
  }
  if (!has_kernel) return composed_cached_attention(qkv, heads, cache, read_position(place, cache), options, rotary);

  const Tensor input = with_dense_rows(qkv);
  Tensor out = allocate({batch, 1, heads, size}, dtype, device);
  const Tensor cos_sin = rotary ? rotary_table(qkv, capacity, *rotary) : Tensor();
  const View packed = view_of(input), cached = view_of(cache);
  backend(device).cached_attention({.attention = {.out = heads_of_token(view_of(out), 0, heads),
                                                  .q = heads_of_token(packed, 0, heads),
                                                  .k = half_of_cache(cached, 0),
                                                  .v = half_of_cache(cached, 1),
                                                  .scale = score_scale("cached_attention", options, size),
                                                  .variant = bound ? &bound->variant : nullptr},
                                    .k = heads_of_token(packed, heads, kv_heads),
                                    .v = heads_of_token(packed, heads + kv_heads, kv_heads),
                                    .position = view_of(place),
                                    .cos_sin = view_of(cos_sin),
                                    .normalize = rotary && rotary->normalize,
                                    .eps = rotary ? rotary->eps : 0});
  mark_changed(cache);
  return out;
}

void with_weight_prefetch(const std::function<void()>& step) { detail::cpu::with_spinning_pool(step); }

Tensor sample_logits(const Tensor& logits, const Tensor& seeds, const SamplingOptions& options) {
  FG_OP;
  constexpr const char* op = "sample_logits";
  check_floating(op, logits);
  check(logits.dim() == 2 && logits.size(1) > 0 && logits.size(1) <= 1 << 30,
        "{}: the logits must be [rows, classes], with 1 to 2^30 classes, not {}", op, logits.shape());
  const Tensor row_seeds = dense(as_index(op, seeds));
  check(seeds.shape() == Shape{logits.size(0)}, "{}: logits {} need a seed for each row, not {}", op, logits.shape(),
        seeds.shape());
  check_same_device(op, {logits, seeds});
  check(options.temperature >= 0 && std::isfinite(options.temperature),
        "{}: the temperature must be finite and not negative, not {}", op, options.temperature);
  check(options.top_k >= 0, "{}: top_k cannot be negative: {}", op, options.top_k);
  check(options.top_p > 0 && options.top_p <= 1, "{}: top_p must be above 0 and at most 1, not {}", op, options.top_p);

  Tensor out = allocate({logits.size(0)}, int64, logits.device());
  if (out.numel() == 0) return out;
  const Tensor input = with_dense_rows(logits);
  const sampling::Rule rule{
      .is_greedy = options.temperature == 0,
      .inverse_temperature = static_cast<float>(std::clamp<double>(1 / options.temperature, FLT_MIN, FLT_MAX)),
      .top_k = options.top_k < logits.size(1) ? options.top_k : 0,
      .top_p = options.top_p};
  backend(out.device()).sample({view_of(out), view_of(input), view_of(row_seeds), rule});
  return out;
}

}  // namespace flashgrad
