// A decoder-only transformer.
#pragma once

#include <flashgrad/kernels/attention_kernel.h>
#include <flashgrad/nn/containers.h>
#include <flashgrad/nn/layers.h>
#include <flashgrad/ops/loss.h>

#include "model_config.h"

namespace flashgrad::gpt {

/// The keys and values of the tokens that a model has seen. It starts empty, and holds at most the model's context.
struct KvCache {
  int64_t length = 0;
  Tensors layers;  ///< each [2, batch, heads, context, head size], allocated on first use

  /// Forgets the tokens and keeps the memory.
  void clear() { length = 0; }
};

namespace detail {
class Block;
}

/// Its const functions may run on several threads at once in eval mode, under NoGrad, each with its own cache.
class Gpt : public nn::Module {
 public:
  /// Draws the weights from the default generator, in float32.
  explicit Gpt(const ModelConfig& config, Device device = cpu);
  /// Takes the weights from what `weights` gave, which is quicker than drawing them first.
  Gpt(const ModelConfig& config, const StateDict& weights, Device device = cpu);

  const ModelConfig& config() const { return config_; }
  Device device() const { return tokens_.weight.device(); }

  /// Logits [batch, time, vocabulary] for ids [batch, time]. With a cache, the ids follow the tokens that it holds, and
  /// join them, under NoGrad. All of them together must fit the context.
  Tensor operator()(const Tensor& ids, KvCache* cache = nullptr) const;
  /// The same for the last position alone: [batch, vocabulary].
  Tensor next_logits(const Tensor& ids, KvCache* cache = nullptr) const;
  /// The cross-entropy of targets [batch, time], in nats.
  Tensor loss(const Tensor& ids, const Tensor& targets, Reduction reduction = Reduction::mean) const;
  /// Each layer's attention weights [batch, heads, time, time].
  Tensors attention_weights(const Tensor& ids) const;
  /// The kernel that attention runs on, with activations of this dtype.
  AttentionKernel attention_kernel(DType dtype) const;
  void force_attention_kernel(AttentionKernel kernel);

  /// Runs each block again during backward instead of keeping its activations.
  void checkpoint_activations(bool on) { checkpoint_activations_ = on; }

  /// The parameters by name, sharing the model's memory. Unlike `state_dict`, it leaves out the rows that pad the
  /// vocabulary. The names are tokens.weight, positions.weight, blocks.N.{norm1,qkv,mix,norm2,up,down}.{weight,bias},
  /// blocks.N.attention.*, norm.{weight,bias} and head.weight, for those that the configuration has.
  StateDict weights() const;
  /// Copies in what `weights` gave. Missing, extra and misshapen entries are errors.
  void load_weights(const StateDict& weights);

 private:
  struct Unfilled {};

  Gpt(const ModelConfig& config, Device device, Unfilled);
  Tensor features(const Tensor& ids, KvCache* cache, Tensors* attention_weights) const;
  Tensor padded_logits(const Tensor& features) const;
  void check_input(const Tensor& ids, const KvCache* cache) const;
  Shape cache_shape(const Tensor& input) const;
  /// Makes an empty cache fit the embeddings `x`.
  void prepare(KvCache& cache, const Tensor& x) const;

  ModelConfig config_;
  nn::Embedding& tokens_;
  nn::Embedding* positions_;
  nn::ModuleList<detail::Block>& blocks_;
  nn::Norm& norm_;
  nn::Linear* head_;
  bool checkpoint_activations_ = false;
};

namespace detail {
/// The elements of `weights()`.
int64_t count_weights(const Gpt& model);
}  // namespace detail

/// The loss and the gradients do not depend on how far the vocabulary is padded, but the products' speed does.
int64_t padded_vocabulary(int64_t vocabulary);

}  // namespace flashgrad::gpt
