// One transformer block: attention, then a two-layer perceptron.
#pragma once

#include <flashgrad/flashgrad.h>

#include "../attention_registry.h"
#include "architectures.h"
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
        q_norm_(add_head_norm("q_norm")),
        k_norm_(add_head_norm("k_norm")),
        attention_(static_cast<LayerAttention&>(add_owned("attention", make_attention(config, layer)))),
        mix_(add_linear("mix", config.attention_width(), config.width)),
        norm2_(static_cast<nn::Norm&>(add_owned("norm2", parts.make_norm()))),
        up_(add_linear("up", config.width, (is_gated() ? 2 : 1) * config.hidden_width())),
        down_(add_linear("down", config.hidden_width(), config.width)) {}

  std::map<std::string, const nn::LoraLinear*> linears() const {
    return {{"qkv", &qkv_}, {"mix", &mix_}, {"up", &up_}, {"down", &down_}};
  }

  void draw_weights() const {
    for (const nn::Linear* linear : {&qkv_, &mix_, &up_, &down_}) {
      const bool writes = linear == &mix_ || linear == &down_;
      nn::init::normal_(linear->weight, 0, writes ? parts_.writing_deviation : parts_.reading_deviation);
      if (linear->bias.defined()) nn::init::zeros_(linear->bias);
    }
  }

  /// After the whole model has been frozen, lets the low-rank changes and the attention's own parameters learn.
  void thaw_adapters() const {
    attention_.freeze(false);
    for (const auto& [name, linear] : linears()) {
      for (const Tensor& factor : {linear->lora_a, linear->lora_b}) factor.set_requires_grad();
    }
  }

  /// Empty unless `parameter` is one of this block's matrices, or its attention's.
  std::optional<Role> role(const Tensor& parameter) const {
    const auto is_it = [&](const Tensor& other) { return parameter.is(other); };
    if (is_it(qkv_.weight)) return Role{Role::matrix, config_.heads / config_.key_heads() + 2};
    if (is_it(up_.weight) && is_gated()) return Role{Role::matrix, 2};
    if (is_it(mix_.weight) || is_it(up_.weight) || is_it(down_.weight)) return Role{Role::matrix};
    if (std::ranges::any_of(attention_.parameters(), is_it)) return attention_.role(parameter);
    return {};
  }

  AttentionOptions attention_options(const LayerPass& pass = {}) const {
    const double dropout = training() ? config_.attention_dropout : 0;
    return {.variant = attention_.variant() & pass.within_items,
            .causal = true,
            .dropout = dropout,
            .scale = parts_.score_scale,
            .kernel = kernel_};
  }
  void force_attention_kernel(AttentionKernel kernel) { kernel_ = kernel; }

 private:
  Tensor attend(const Tensor& x, const LayerPass& pass) const {
    Tensor qkv = unflatten(qkv_(x), 2, {-1, config_.head_size()});
    if (q_norm_ != nullptr) qkv = with_normalized_heads(qkv);
    if (parts_.rotary) {
      RotaryOptions turns = *parts_.rotary;
      turns.offset = pass.start;
      turns.heads = config_.heads + config_.key_heads();
      qkv = rotary(qkv, turns);
    }
    return mix_(shaped_like(x, attention_.attend({x, qkv, config_.heads, attention_options(pass), pass})));
  }

  Tensor mlp(const Tensor& x) const {
    if (is_gated()) {
      const Tensors halves = chunk(up_(x), 2, -1);
      return down_(silu(halves[0]) * halves[1]);
    }
    if (config_.lora > 0) return down_(parts_.activation == Activation::gelu ? gelu(up_(x)) : relu_squared(up_(x)));
    return feed_forward(x, up_.weight, down_.weight, {parts_.activation, up_.bias, down_.bias});
  }

  bool is_gated() const { return parts_.activation == Activation::none; }

  Tensor with_normalized_heads(const Tensor& qkv) const {
    const Tensors each = split(qkv, {config_.heads, config_.key_heads(), config_.key_heads()}, 2);
    return cat({(*q_norm_)(each[0]), (*k_norm_)(each[1]), each[2]}, 2);
  }

  nn::LoraLinear& add_linear(const std::string& name, int64_t inputs, int64_t outputs) {
    return add(name, nn::LoraLinear(parts_.make_linear(inputs, outputs, config_.has_bias(name)), config_.lora));
  }
  nn::RMSNorm* add_head_norm(const std::string& name) {
    return config_.qk_norm ? &add(name, nn::RMSNorm(config_.head_size(), {.eps = config_.norm_eps})) : nullptr;
  }

  Tensor shaped_like(const Tensor& x, Tensor attended) const {
    const Shape expected = {x.size(0), x.size(1), config_.attention_width()};
    if (attended.defined() && attended.shape() == expected) return attended;
    throw Error("--attention " + config_.attention + " must give [batch, time, width], here " + to_string(expected) +
                ", not " + (attended.defined() ? to_string(attended.shape()) : "nothing"));
  }

  ModelConfig config_;
  Parts parts_;
  nn::Norm& norm1_;
  nn::LoraLinear& qkv_;
  nn::RMSNorm* q_norm_;
  nn::RMSNorm* k_norm_;
  LayerAttention& attention_;
  nn::LoraLinear& mix_;
  nn::Norm& norm2_;
  nn::LoraLinear& up_;
  nn::LoraLinear& down_;
  AttentionKernel kernel_ = AttentionKernel::automatic;
};

}  // namespace flashgrad::gpt::detail
