// One transformer block: attention, then a two-layer perceptron.
#pragma once

#include <flashgrad/flashgrad.h>

#include <cmath>

#include "attention_registry.h"

namespace flashgrad::gpt::detail {

inline bool is_modern(const ModelConfig& config) { return config.architecture == Architecture::modern; }

inline std::unique_ptr<nn::Norm> make_norm(const ModelConfig& config) {
  if (is_modern(config)) return std::make_unique<nn::RMSNorm>(config.width, nn::NormOptions{.affine = false});
  return std::make_unique<nn::LayerNorm>(config.width, nn::NormOptions{.bias = config.bias});
}

/// What a block needs besides its input.
struct Pass {
  int64_t start = 0;                     ///< the first token's position
  Tensor cache;                          ///< this block's, if there is one
  Tensors* attention_weights = nullptr;  ///< collects them, if they are wanted
};

/// The residual stream travels as a sum that is still to be made, {x, branch}, so that dropout, the addition and the
/// next norm are one kernel, also between blocks.
class Block : public nn::Module {
 public:
  Block(const ModelConfig& config, int64_t layer)
      : config_(config),
        norm1_(static_cast<nn::Norm&>(add_owned("norm1", make_norm(config)))),
        qkv_(add("qkv", nn::Linear(config.width, 3 * config.width, {.bias = config.bias}))),
        attention_(static_cast<LayerAttention&>(add_owned("attention", make_attention(config, layer)))),
        mix_(add("mix", nn::Linear(config.width, config.width, {.bias = config.bias}))),
        norm2_(static_cast<nn::Norm&>(add_owned("norm2", make_norm(config)))),
        up_(add("up", nn::Linear(config.width, 4 * config.width, {.bias = config.bias}))),
        down_(add("down", nn::Linear(4 * config.width, config.width, {.bias = config.bias}))) {}

  /// The first block gets the embeddings alone, with no branch.
  Tensors operator()(const Tensors& stream, const Pass& pass) const {
    const AddNormResult first = stream.size() == 1 ? AddNormResult{stream[0], norm1_(stream[0])}
                                                   : norm1_.add_and_normalize(stream[0], stream[1], config_.dropout);
    const Tensor attended = mix_(flatten(attend(qkv_(first.normalized), pass), 2));
    const AddNormResult second = norm2_.add_and_normalize(first.sum, attended, config_.dropout);
    const Activation activation = is_modern(config_) ? Activation::relu_squared : Activation::gelu;
    return {second.sum, feed_forward(second.normalized, up_.weight, down_.weight, {activation, up_.bias, down_.bias})};
  }

  AttentionOptions attention_options() const {
    const double dropout = training() ? config_.attention_dropout : 0;
    return {.variant = attention_.variant(), .causal = true, .dropout = dropout, .kernel = kernel_};
  }
  void force_attention_kernel(AttentionKernel kernel) { kernel_ = kernel; }

  void draw_weights() const {
    const double reading = is_modern(config_) ? 0.5 / std::sqrt(config_.width) : 0.02;
    const double writing = is_modern(config_) ? 0 : 0.02 / std::sqrt(2 * config_.layers);
    for (const nn::Linear* linear : {&qkv_, &mix_, &up_, &down_}) {
      nn::init::normal_(linear->weight, 0, linear == &mix_ || linear == &down_ ? writing : reading);
      if (linear->bias.defined()) nn::init::zeros_(linear->bias);
    }
  }

 private:
  /// From [batch, time, 3 * width] to [batch, time, heads, size].
  Tensor attend(const Tensor& projected, const Pass& pass) const {
    const int64_t heads = config_.heads;
    Tensor qkv = unflatten(projected, 2, {3 * heads, config_.width / heads});
    if (is_modern(config_)) qkv = rotary(qkv, {.offset = pass.start, .normalize = true, .heads = 2 * heads});

    const auto part = [&](int64_t index) { return transpose(narrow(qkv, 2, index * heads, heads), 1, 2); };
    if (pass.attention_weights != nullptr) {
      pass.attention_weights->push_back(attention_weights(part(0), part(1), attention_options()));
    }
    if (!pass.cache.defined()) return attention(qkv, heads, attention_options());

    const int64_t time = qkv.size(1);
    const auto remembered = [&](int64_t index) {
      const Tensor all = narrow(select(pass.cache, 0, index - 1), 2, 0, pass.start + time);
      copy_(narrow(all, 2, pass.start, time), part(index));
      return all;
    };
    return transpose(attention(part(0), remembered(1), remembered(2), attention_options()), 1, 2);
  }

  ModelConfig config_;
  nn::Norm& norm1_;
  nn::Linear& qkv_;
  LayerAttention& attention_;
  nn::Linear& mix_;
  nn::Norm& norm2_;
  nn::Linear& up_;
  nn::Linear& down_;
  AttentionKernel kernel_ = AttentionKernel::automatic;
};

}  // namespace flashgrad::gpt::detail
