#include "../model.h"

#include <fmt/format.h>

#include "parts.h"
#include "trials.h"

namespace flashgrad::gpt {
namespace {

using detail::Block;
using detail::Residual;

/// The block's activations are made again in backward, instead of being kept.
Residual recomputed(const Block& block, const Residual& input, const detail::LayerPass& pass, double dropout) {
  const auto run = [&block, pass, dropout](const Tensors& tensors) {
    Residual x(tensors, dropout);
    block(x, pass);
    return x.tensors();
  };
  return {checkpoint(run, input.tensors()), dropout};
}

}  // namespace

Tensor Gpt::embed(const Tensor& ids, const detail::LayerPass& pass) const {
  const Fusion off(false);  // so that the presets start with no compiler
  Tensor x = tokens_(ids);
  if (positions_ != nullptr) {
    const int64_t end = pass.start + ids.size(1);
    x = x + (*positions_)(pass.positions.defined() ? pass.positions : arange(pass.start, end, 1, {.device = device()}));
  } else if (normalizes_embeddings_) {
    x = rms_norm(x);
  }
  return dropout(x, config().dropout, training());
}

Tensor Gpt::features(const Tensor& ids, KvCache* cache, Tensors* maps, const Tensor& positions) const {
  check_input(ids, cache);
  const int64_t start = cache != nullptr ? cache->length : 0;
  if (cache != nullptr) {
    if (start == 0) cache->states.clear();
    cache->layers.resize(config().layers);
    cache->states.resize(config().layers);
  }

  detail::LayerPass pass{start, config().context};
  if (positions.defined()) pass = detail::LayerPass::packed(config().context, positions);
  pass.cache_grows = cache_grows_;
  // A base in 16 bits may have parameters in float32 beside it.
  std::optional<Autocast> narrow_products;
  if (const DType base = tokens_.weight.dtype(); element_size(base) == 2) narrow_products.emplace(base);
  const double rate = config().dropout;
  Residual x({embed(ids, pass)}, rate);
  for (int64_t layer = 0; layer < config().layers; ++layer) {
    if (cache != nullptr) pass.keys_and_values = &cache->layers[layer];
    if (cache != nullptr) pass.state = &cache->states[layer];
    if (maps != nullptr) pass.map = &(*maps)[layer];
    if (checkpoint_activations_ && grad_enabled()) {
      x = recomputed(blocks_[layer], x, pass, rate);
    } else {
      blocks_[layer](x, pass);
    }
  }
  if (cache != nullptr) cache->length = start + ids.size(1);
  return x.normalized(norm_);
}

Tensor Gpt::padded_logits(const Tensor& features) const { return linear(features, output_weight()); }

bool Gpt::has_room_for_logits(int64_t tokens) const {
  const int64_t logits = tokens * config().vocabulary;
  if (logits <= 1 << 25) return true;
  if (!grad_enabled()) return logits <= 1 << 27;
  // In float32 they may take an eighth of the memory.
  return !checkpoint_activations_ && 32 * logits <= device_info(device()).memory_bytes;
}

Tensor Gpt::operator()(const Tensor& ids, KvCache* cache) const {
  return narrow(padded_logits(features(ids, cache, nullptr)), -1, 0, config().vocabulary);
}

Tensor Gpt::next_logits(const Tensor& ids, KvCache* cache) const {
  return narrow(padded_logits(select(features(ids, cache, nullptr), 1, -1)), -1, 0, config().vocabulary);
}

Tensor Gpt::loss(const Tensor& ids, const Tensor& targets, Reduction reduction) const {
  return Gpt::packed_loss(ids, targets, {}, reduction);
}

Tensor Gpt::packed_loss(const Tensor& ids, const Tensor& targets, const Tensor& positions, Reduction reduction) const {
  const Tensor x = features(ids, nullptr, nullptr, positions);
  const CrossEntropyOptions options{.reduction = reduction, .classes = config().vocabulary};
  if (config().vocabulary <= detail::largest_small_vocabulary) return cross_entropy(padded_logits(x), targets, options);
  return linear_cross_entropy(x, output_weight(), targets, options, has_room_for_logits(ids.numel()) ? ids.numel() : 0);
}

bool Gpt::packs_items() const {
  return detail::is_tested_attention(config().attention) || detail::attention_keeps_items_apart(config(), device());
}

Tensors Gpt::attention_weights(const Tensor& ids) const {
  const NoGrad no_grad;
  Tensors maps(config().layers);
  features(ids, nullptr, &maps);
  return maps;
}

AttentionKernel Gpt::attention_kernel(DType dtype) const {
  const Tensor q =
      empty({1, config().heads, std::min<int64_t>(config().context, 4096), config().head_size()}, {dtype, device()});
  const Tensor k = narrow(q, 1, 0, config().key_heads());
  return flashgrad::attention_kernel(q, k, k, blocks_[0].attention_options());
}

void Gpt::force_attention_kernel(AttentionKernel kernel) {
  for (Block& block : blocks_) block.force_attention_kernel(kernel);
}

Role Gpt::role(const Tensor& parameter) const {
  if (parameter.is(tokens_.weight)) return tokens_role_;
  if (positions_ != nullptr && parameter.is(positions_->weight)) return {Role::embedding};
  // It starts at 0, and wants small steps.
  if (head_ != nullptr && parameter.is(head_->weight)) return {.kind = Role::embedding, .lr_factor = 1.0 / 3};
  for (const Block& block : blocks_) {
    if (const std::optional<Role> found = block.role(parameter)) return *found;
  }
  return {parameter.dim() == 2 && config().lora == 0 ? Role::embedding : Role::other};
}

void Gpt::check_input(const Tensor& ids, const KvCache* cache) const {
  if (ids.dim() != 2 || ids.numel() == 0) {
    throw Error("Gpt: ids must be [batch, time] and not empty, but are " + to_string(ids.shape()));
  }
  const int64_t cached = cache != nullptr ? cache->length : 0;
  if (cached + ids.size(1) > config().context) {
    throw Error(fmt::format("Gpt: {} tokens, {} of them cached, do not fit a context of {}", cached + ids.size(1),
                            cached, config().context));
  }
  if (cache != nullptr && grad_enabled())
    throw Error("Gpt: no gradient passes through a cache, so use it under NoGrad");
  if (cached != 0 && std::ssize(cache->layers) != config().layers) {
    throw Error("Gpt: the cache was filled by another model");
  }
}

}  // namespace flashgrad::gpt
