// A decoder-only transformer. model/gpt.cpp shows what it computes.
#pragma once

#include "model/parts.h"

namespace flashgrad::gpt {

/// The architectures gpt2, modern and llama, and any that a program has registered on one of them.
class Gpt : public LanguageModel {
 public:
  /// Initialises the weights from the default generator, in float32.
  explicit Gpt(const ModelConfig& config, Device device = cpu);
  /// Copies in the result of `weights()`, and skips the random initialisation.
  Gpt(const ModelConfig& config, const StateDict& weights, Device device = cpu);

  struct AdoptOptions {
    Device device = cpu;
    bool keep_bfloat16 = false;  ///< for a Llama only; other weights become at least float32
    bool allow_missing = false;  ///< missing tensors, such as LoRA's factors, keep their initial values
  };
  /// Uses the given tensors as the weights, without copying them.
  static Gpt adopt(const ModelConfig& config, StateDict weights, const AdoptOptions& options);

  Device device() const override { return tokens_->weight.device(); }

  /// Logits [batch, time, vocabulary] for ids [batch, time]. With a cache, which needs NoGrad, the ids continue the
  /// cached tokens and are added to the cache. Cached and new tokens together must fit the context.
  Tensor operator()(const Tensor& ids, KvCache* cache = nullptr) const;
  Tensor logits(const Tensor& ids) const override { return (*this)(ids); }
  Tensor next_logits(const Tensor& ids, KvCache* cache = nullptr) const override;
  Tensor loss(const Tensor& ids, const Tensor& targets, Reduction reduction = Reduction::mean) const override;
  Tensor packed_loss(const Tensor& ids, const Tensor& targets, const Tensor& positions,
                     Reduction reduction = Reduction::mean) const override;
  /// True for the built-in parts. Custom ones are tested once: a document must get the same loss packed as alone.
  bool packs_items() const override;

  Tensors attention_weights(const Tensor& ids) const override;
  AttentionKernel attention_kernel(DType dtype) const override;
  void force_attention_kernel(AttentionKernel kernel) override { kernel_ = kernel; }
  void checkpoint_activations(bool on) override { checkpoint_activations_ = on; }
  Role role(const Tensor& parameter) const override;

  /// Unlike `state_dict`, it leaves out the rows that pad the vocabulary. docs/formats.md lists the names.
  StateDict weights() const override;
  void load_weights(const StateDict& weights) override;
  /// Merges any LoRA factors, and drops the attention layers' own parameters if `tuned` has another --attention.
  StateDict weights_for(const ModelConfig& tuned) const override;

 protected:
  Tensor unpacked_loss(const Batch& batch, Reduction reduction) const override;

 private:
  explicit Gpt(const std::shared_ptr<detail::Builder>& builder);

  Pass begin_pass(const Tensor& ids, const Tensor& positions = {}, KvCache* cache = nullptr) const;
  Tensor embed(const Pass& pass) const;
  Tensor features(const Pass& pass) const;
  OutputLayer output_layer() const;
  Tensor loss_of(const Tensor& features, const Batch& batch, Reduction reduction) const;
  StateDict padded(StateDict weights) const;

  std::shared_ptr<detail::Builder> builder_;
  Blocks blocks_;
  nn::Embedding* tokens_ = nullptr;
  nn::Embedding* positions_ = nullptr;  ///< null with RoPE
  Norm* norm_ = nullptr;
  nn::Embedding* head_ = nullptr;  ///< the LM head; null if it is tied to `tokens_`
  const Stack* stack_ = nullptr;
  const Loss* loss_ = nullptr;
  AttentionKernel kernel_ = AttentionKernel::automatic;
  bool checkpoint_activations_ = false;
};

/// The vocabulary rounded up to a size at which matmuls are fast. The padding changes neither loss nor gradients.
int64_t padded_vocabulary(int64_t vocabulary);

}  // namespace flashgrad::gpt
