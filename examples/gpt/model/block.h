// One transformer block: attention, then a two-layer perceptron.
#pragma once

#include <flashgrad/flashgrad.h>

#include "../attention_registry.h"
#include "architecture.h"
#include "residual.h"

namespace flashgrad::gpt::detail {

class Block : public nn::Module {
 public:
  void operator()(Residual& x, const LayerPass& pass) const {
    x += attend(x.normalized(norm1_), pass);
    x += mlp(x.normalized(norm2_));
  }

  Block(const ModelConfig& config, const Parts& parts, int64_t layer)
      : config_(config),
        parts_(parts),
        norm1_(static_cast<nn::Norm&>(add_owned("norm1", parts.make_norm()))),
        qkv_(add_linear("qkv", config.width, (config.heads + 2 * config.key_heads()) * config.head_size())),
        attention_(static_cast<LayerAttention&>(add_owned("attention", make_attention(config, layer)))),
        mix_(add_linear("mix", config.width, config.width)),
        norm2_(static_cast<nn::Norm&>(add_owned("norm2", parts.make_norm()))),
        up_(add_linear("up", config.width, 4 * config.width)),
        down_(add_linear("down", 4 * config.width, config.width)) {}

  void draw_weights() const {
    for (const nn::Linear* linear : {&qkv_, &mix_, &up_, &down_}) {
      const bool writes = linear == &mix_ || linear == &down_;
      nn::init::normal_(linear->weight, 0, writes ? parts_.writing_deviation : parts_.reading_deviation);
      if (linear->bias.defined()) nn::init::zeros_(linear->bias);
    }
  }

  /// Empty unless `parameter` is one of this block's matrices, or its attention's.
  std::optional<Role> role(const Tensor& parameter) const {
    const auto is_it = [&](const Tensor& other) { return parameter.is(other); };
    if (is_it(qkv_.weight)) return Role{Role::matrix, config_.heads / config_.key_heads() + 2};
    if (is_it(mix_.weight) || is_it(up_.weight) || is_it(down_.weight)) return Role{Role::matrix};
    if (std::ranges::any_of(attention_.parameters(), is_it)) return attention_.role(parameter);
    return {};
  }

  AttentionOptions attention_options(const LayerPass& pass = {}) const {
    const double dropout = training() ? config_.attention_dropout : 0;
    return {.variant = attention_.variant() & pass.within_items, .causal = true, .dropout = dropout, .kernel = kernel_};
  }
  void force_attention_kernel(AttentionKernel kernel) { kernel_ = kernel; }

 private:
  Tensor attend(const Tensor& x, const LayerPass& pass) const {
    Tensor qkv = unflatten(qkv_(x), 2, {-1, config_.head_size()});
    if (parts_.rotary) {
      qkv = rotary(qkv, {.offset = pass.start, .normalize = true, .heads = config_.heads + config_.key_heads()});
    }
    return mix_(shaped_like(x, attention_.attend({x, qkv, config_.heads, attention_options(pass), pass})));
  }

  Tensor mlp(const Tensor& x) const {
    return feed_forward(x, up_.weight, down_.weight, {parts_.activation, up_.bias, down_.bias});
  }

  nn::Linear& add_linear(const std::string& name, int64_t inputs, int64_t outputs) {
    return add(name, nn::Linear(inputs, outputs, {.bias = config_.bias}));
  }

  Tensor shaped_like(const Tensor& x, Tensor attended) const {
    if (attended.defined() && attended.shape() == x.shape()) return attended;
    throw Error("--attention " + config_.attention + " must give [batch, time, width], here " + to_string(x.shape()) +
                ", not " + (attended.defined() ? to_string(attended.shape()) : "nothing"));
  }

  ModelConfig config_;
  Parts parts_;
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
