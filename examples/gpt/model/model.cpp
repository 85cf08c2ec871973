#include "../model.h"

#include <fmt/format.h>

#include "block.h"
#include "trials.h"

namespace flashgrad::gpt {
namespace {

using detail::Block;
using detail::Residual;

bool has_vocabulary_rows(const std::string& name) { return name == "tokens.weight" || name == "head.weight"; }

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
  const Tensor x = tokens_(ids);
  if (positions_ == nullptr) return rms_norm(x);
  if (pass.positions.defined()) return x + (*positions_)(pass.positions);
  return x + (*positions_)(arange(pass.start, pass.start + ids.size(1), 1, {.device = device()}));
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
  const double rate = config().dropout;
  Residual x({dropout(embed(ids, pass), rate, training())}, rate);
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

Tensor Gpt::padded_logits(const Tensor& features) const {
  return linear(features, head_ != nullptr ? head_->weight : tokens_.weight);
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
  return cross_entropy(padded_logits(features(ids, nullptr, nullptr, positions)), targets,
                       {.reduction = reduction, .classes = config().vocabulary});
}

bool Gpt::packs_items() const { return detail::attention_keeps_items_apart(config()); }

Tensors Gpt::attention_weights(const Tensor& ids) const {
  const NoGrad no_grad;
  Tensors maps(config().layers);
  features(ids, nullptr, &maps);
  return maps;
}

AttentionKernel Gpt::attention_kernel(DType dtype) const {
  const Tensor q = empty({1, config().heads, config().context, config().head_size()}, {dtype, device()});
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
  return {parameter.dim() == 2 ? Role::embedding : Role::other};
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

Gpt::Gpt(Unfilled, const ModelConfig& config, const detail::Parts& parts, Device device)
    : LanguageModel(config),
      tokens_(add("tokens", nn::Embedding(padded_vocabulary(config.vocabulary), config.width))),
      positions_(parts.rotary ? nullptr : &add("positions", nn::Embedding(config.context, config.width))),
      blocks_(add("blocks",
                  nn::ModuleList<Block>(config.layers, [&](int64_t layer) { return Block(config, parts, layer); }))),
      norm_(static_cast<nn::Norm&>(add_owned("norm", parts.make_norm()))),
      head_(parts.tied ? nullptr : &add("head", nn::Linear(config.width, tokens_.weight.size(0), {.bias = false}))),
      tokens_role_(parts.tokens_role) {
  to(device);
  nn::init::zeros_(tokens_.weight);
  if (head_ != nullptr) nn::init::zeros_(head_->weight);
}

Gpt::Gpt(const ModelConfig& config, Device device) : Gpt(Unfilled{}, config, detail::parts_of(config), device) {
  const double deviation = detail::parts_of(config).embedding_deviation;
  nn::init::normal_(Gpt::weights().at("tokens.weight"), 0, deviation);
  if (positions_ != nullptr) nn::init::normal_(positions_->weight, 0, deviation);
  for (const Block& block : blocks_) block.draw_weights();
}

Gpt::Gpt(const ModelConfig& config, const StateDict& weights, Device device)
    : Gpt(Unfilled{}, config, detail::parts_of(config), device) {
  const auto tokens = weights.find("tokens.weight");
  if (tokens != weights.end() && tokens->second.dtype() == float64) to(float64);
  Gpt::load_weights(weights);
}

StateDict Gpt::weights() const {
  StateDict weights = state_dict();
  for (auto& [name, weight] : weights) {
    if (has_vocabulary_rows(name)) weight = narrow(detach(weight), 0, 0, config().vocabulary);
  }
  return weights;
}

void Gpt::load_weights(const StateDict& weights) {
  const NoGrad no_grad;
  StateDict padded = weights;
  const int64_t padding = tokens_.weight.size(0) - config().vocabulary;
  for (auto& [name, weight] : padded) {
    if (!has_vocabulary_rows(name)) continue;
    if (weight.shape() != Shape{config().vocabulary, config().width}) {
      throw Error(fmt::format("Gpt: {} must be [{}, {}], not {}", name, config().vocabulary, config().width,
                              to_string(weight.shape())));
    }
    weight = pad(weight, {0, 0, 0, padding});
  }
  load_state_dict(padded);
}

StateDict Gpt::weights_for(const ModelConfig& tuned) const {
  StateDict kept = weights();
  if (tuned.attention == config().attention) return kept;
  std::erase_if(kept, [](const auto& weight) { return weight.first.find(".attention.") != std::string::npos; });
  return kept;
}

int64_t padded_vocabulary(int64_t vocabulary) {
  const int64_t multiple = vocabulary > 1024 ? 64 : 8;
  return (vocabulary + multiple - 1) / multiple * multiple;
}

}  // namespace flashgrad::gpt
