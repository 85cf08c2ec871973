#include "model.h"

#include <fmt/format.h>

#include "block.h"

namespace flashgrad::gpt {
namespace {

using detail::Block;
using detail::is_modern;

ModelConfig checked(const ModelConfig& config) {
  config.check();
  return config;
}

bool has_vocabulary_rows(const std::string& name) { return name == "tokens.weight" || name == "head.weight"; }

}  // namespace

Tensor Gpt::features(const Tensor& ids, KvCache* cache, Tensors* attention_weights) const {
  check_input(ids, cache);
  const int64_t start = cache != nullptr ? cache->length : 0;
  const int64_t end = start + ids.size(1);
  Tensor x = tokens_(ids);
  x = is_modern(config_) ? rms_norm(x) : x + (*positions_)(arange(start, end, 1, {.device = device()}));
  if (cache != nullptr && start == 0) prepare(*cache, x);

  Tensors stream = {dropout(x, config_.dropout, training())};
  for (int64_t layer = 0; layer < config_.layers; ++layer) {
    const detail::Pass pass{start, cache != nullptr ? cache->layers[layer] : Tensor(), attention_weights};
    const auto block = [&block = blocks_[layer], pass](const Tensors& input) { return block(input, pass); };
    stream = checkpoint_activations_ && grad_enabled() ? checkpoint(block, stream) : block(stream);
  }
  if (cache != nullptr) cache->length = end;
  return norm_.add_and_normalize(stream[0], stream[1], config_.dropout).normalized;
}

Tensor Gpt::padded_logits(const Tensor& features) const {
  return linear(features, is_modern(config_) ? head_->weight : tokens_.weight);
}

Tensor Gpt::operator()(const Tensor& ids, KvCache* cache) const {
  return narrow(padded_logits(features(ids, cache, nullptr)), -1, 0, config_.vocabulary);
}

Tensor Gpt::next_logits(const Tensor& ids, KvCache* cache) const {
  return narrow(padded_logits(select(features(ids, cache, nullptr), 1, -1)), -1, 0, config_.vocabulary);
}

Tensor Gpt::loss(const Tensor& ids, const Tensor& targets, Reduction reduction) const {
  return cross_entropy(padded_logits(features(ids, nullptr, nullptr)), targets,
                       {.reduction = reduction, .classes = config_.vocabulary});
}

Tensors Gpt::attention_weights(const Tensor& ids) const {
  const NoGrad no_grad;
  Tensors weights;
  features(ids, nullptr, &weights);
  return weights;
}

AttentionKernel Gpt::attention_kernel(DType dtype) const {
  const Tensor q = empty({1, config_.heads, config_.context, config_.width / config_.heads}, {dtype, device()});
  return flashgrad::attention_kernel(q, q, q, blocks_[0].attention_options());
}

void Gpt::force_attention_kernel(AttentionKernel kernel) {
  for (Block& block : blocks_) block.force_attention_kernel(kernel);
}

void Gpt::check_input(const Tensor& ids, const KvCache* cache) const {
  if (ids.dim() != 2 || ids.numel() == 0) {
    throw Error("Gpt: ids must be [batch, time] and not empty, but are " + to_string(ids.shape()));
  }
  const int64_t cached = cache != nullptr ? cache->length : 0;
  if (cached + ids.size(1) > config_.context) {
    throw Error(fmt::format("Gpt: {} tokens, {} of them cached, do not fit a context of {}", cached + ids.size(1),
                            cached, config_.context));
  }
  if (cache != nullptr && grad_enabled())
    throw Error("Gpt: no gradient passes through a cache, so use it under NoGrad");
  if (cached != 0 && (std::ssize(cache->layers) != config_.layers || cache->layers[0].shape() != cache_shape(ids))) {
    throw Error("Gpt: the cache was filled by another model, or not for a batch of " + std::to_string(ids.size(0)));
  }
}

Shape Gpt::cache_shape(const Tensor& input) const {
  return {2, input.size(0), config_.heads, config_.context, config_.width / config_.heads};
}

void Gpt::prepare(KvCache& cache, const Tensor& x) const {
  cache.layers.resize(config_.layers);
  for (Tensor& layer : cache.layers) {
    if (!layer.defined() || layer.shape() != cache_shape(x) || layer.dtype() != x.dtype() ||
        layer.device() != device()) {
      layer = empty(cache_shape(x), like(x));
    }
  }
}

Gpt::Gpt(const ModelConfig& config, Device device, Unfilled)
    : config_(checked(config)),
      tokens_(add("tokens", nn::Embedding(padded_vocabulary(config.vocabulary), config.width))),
      positions_(is_modern(config) ? nullptr : &add("positions", nn::Embedding(config.context, config.width))),
      blocks_(add("blocks", nn::ModuleList<Block>(config.layers, [&](int64_t layer) { return Block(config, layer); }))),
      norm_(static_cast<nn::Norm&>(add_owned("norm", detail::make_norm(config)))),
      head_(is_modern(config) ? &add("head", nn::Linear(config.width, tokens_.weight.size(0), {.bias = false}))
                              : nullptr) {
  to(device);
  nn::init::zeros_(tokens_.weight);
  if (head_ != nullptr) nn::init::zeros_(head_->weight);
}

Gpt::Gpt(const ModelConfig& config, Device device) : Gpt(config, device, Unfilled{}) {
  nn::init::normal_(weights().at("tokens.weight"), 0, is_modern(config) ? 1 : 0.02);
  if (positions_ != nullptr) nn::init::normal_(positions_->weight, 0, 0.02);
  for (const Block& block : blocks_) block.draw_weights();
}

Gpt::Gpt(const ModelConfig& config, const StateDict& weights, Device device) : Gpt(config, device, Unfilled{}) {
  const auto tokens = weights.find("tokens.weight");
  if (tokens != weights.end() && tokens->second.dtype() == float64) to(float64);
  load_weights(weights);
}

StateDict Gpt::weights() const {
  StateDict weights = state_dict();
  for (auto& [name, weight] : weights) {
    if (has_vocabulary_rows(name)) weight = narrow(detach(weight), 0, 0, config_.vocabulary);
  }
  return weights;
}

void Gpt::load_weights(const StateDict& weights) {
  const NoGrad no_grad;
  StateDict padded = weights;
  const int64_t padding = tokens_.weight.size(0) - config_.vocabulary;
  for (auto& [name, weight] : padded) {
    if (!has_vocabulary_rows(name)) continue;
    if (weight.shape() != Shape{config_.vocabulary, config_.width}) {
      throw Error(fmt::format("Gpt: {} must be [{}, {}], not {}", name, config_.vocabulary, config_.width,
                              to_string(weight.shape())));
    }
    weight = pad(weight, {0, 0, 0, padding});
  }
  load_state_dict(padded);
}

int64_t detail::count_weights(const Gpt& model) {
  int64_t count = 0;
  for (const auto& [name, weight] : model.weights()) count += weight.numel();
  return count;
}

int64_t padded_vocabulary(int64_t vocabulary) {
  const int64_t multiple = vocabulary > 1024 ? 64 : 8;
  return (vocabulary + multiple - 1) / multiple * multiple;
}

}  // namespace flashgrad::gpt
