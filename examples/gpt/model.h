// A decoder-only transformer.
#pragma once

#include <flashgrad/nn/containers.h>
#include <flashgrad/nn/layers.h>

#include "language_model.h"

namespace flashgrad::gpt {

namespace detail {
class Block;
struct LayerPass;
struct Parts;
struct GptLoader;
}  // namespace detail

/// The architectures gpt2, modern and llama.
class Gpt : public LanguageModel {
 public:
  /// Draws the weights from the default generator, in float32.
  explicit Gpt(const ModelConfig& config, Device device = cpu);
  /// Takes the weights from what `weights` gave, which is quicker than drawing them first.
  Gpt(const ModelConfig& config, const StateDict& weights, Device device = cpu);

  Device device() const override { return tokens_.weight.device(); }

  /// Logits [batch, time, vocabulary] for ids [batch, time]. With a cache, the ids follow the tokens that it holds, and
  /// join them, under NoGrad. All of them together must fit the context.
  Tensor operator()(const Tensor& ids, KvCache* cache = nullptr) const;
  Tensor logits(const Tensor& ids) const override { return (*this)(ids); }
  Tensor next_logits(const Tensor& ids, KvCache* cache = nullptr) const override;
  Tensor loss(const Tensor& ids, const Tensor& targets, Reduction reduction = Reduction::mean) const override;
  Tensor packed_loss(const Tensor& ids, const Tensor& targets, const Tensor& positions,
                     Reduction reduction = Reduction::mean) const override;
  /// Tries whether the attention gives an item the same alone as after another.
  bool packs_items() const override;

  Tensors attention_weights(const Tensor& ids) const override;
  AttentionKernel attention_kernel(DType dtype) const override;
  void force_attention_kernel(AttentionKernel kernel) override;
  void checkpoint_activations(bool on) override { checkpoint_activations_ = on; }
  Role role(const Tensor& parameter) const override;

  /// Unlike `state_dict`, it leaves out the rows that pad the vocabulary. The names are tokens.weight,
  /// positions.weight, blocks.N.{norm1,qkv,mix,norm2,up,down}.{weight,bias}, blocks.N.attention.*,
  /// blocks.N.{q_norm,k_norm}.weight, the linear layers' lora_a and lora_b, norm.{weight,bias} and head.weight, for
  /// those that the configuration has.
  StateDict weights() const override;
  void load_weights(const StateDict& weights) override;
  /// Low-rank changes are merged, and another attention starts afresh.
  StateDict weights_for(const ModelConfig& tuned) const override;

 private:
  friend struct detail::GptLoader;
  struct Unfilled {};

  Gpt(Unfilled, const ModelConfig& config, const detail::Parts& parts);
  StateDict padded(StateDict weights) const;
  Tensor embed(const Tensor& ids, const detail::LayerPass& pass) const;
  Tensor features(const Tensor& ids, KvCache* cache, Tensors* maps, const Tensor& positions = {}) const;
  const Tensor& output_weight() const { return head_ != nullptr ? head_->weight : tokens_.weight; }
  bool has_room_for_logits(int64_t tokens) const;
  Tensor padded_logits(const Tensor& features) const;
  void check_input(const Tensor& ids, const KvCache* cache) const;

  nn::Embedding& tokens_;
  nn::Embedding* positions_;
  nn::ModuleList<detail::Block>& blocks_;
  nn::Norm& norm_;
  nn::Linear* head_;
  Role tokens_role_;
  bool normalizes_embeddings_;
  bool cache_grows_;
  bool checkpoint_activations_ = false;
};

namespace detail {
struct GptLoader {
  /// Takes the weights' own memory. A Llama's stay bfloat16 if they are and may; all else becomes at least float32.
  /// `partly` lets what is not a block's matrix or an embedding be missing.
  static Gpt adopt(const ModelConfig& config, StateDict weights, Device device, bool keep_bfloat16,
                   bool partly = false);
};
}  // namespace detail

/// The loss and the gradients do not depend on how far the vocabulary is padded, but the products' speed does.
int64_t padded_vocabulary(int64_t vocabulary);

}  // namespace flashgrad::gpt
