// All that the trainer, the sampler and the reports know of a model. docs/own-models.md is the guide.
#pragma once

#include <flashgrad/kernels/attention_kernel.h>
#include <flashgrad/nn/module.h>
#include <flashgrad/ops/loss.h>

#include "data/batches.h"
#include "model/model_config.h"

namespace flashgrad::gpt {

/// What a model remembers of the tokens that it has seen. It starts empty, and holds at most the model's context.
struct KvCache {
  int64_t length = 0;
  /// In a Gpt, keys and values: each [2, batch, kv heads, room, head size].
  Tensors layers;
  /// Each layer's own decoding state, which starts afresh whenever the length is 0.
  std::vector<StateDict> states{};
  StateDict remembered{};  ///< what a Gpt's parts gave to `Pass::remember`
  int64_t room = 0;        ///< the tokens that a Gpt makes memory for, up to its context
  /// The length again, on the device. The sampler sets it for a pass over one token, which can then be replayed.
  Tensor position{};

  /// Forgets the tokens and keeps the keys' and values' memory.
  void clear() { length = 0; }
  /// Raises `room` to a power of two that is more than `tokens`, unless it holds them already.
  void reserve(int64_t tokens);
};

/// How the optimizers treat a parameter.
struct Role {
  enum Kind : unsigned char {
    other,      ///< AdamW, with no weight decay
    embedding,  ///< a row for each token or position: AdamW, with weight decay unless Muon is in use
    matrix,     ///< Muon if it is in use, and otherwise AdamW; with weight decay
  };

  Kind kind = other;
  int64_t row_blocks = 1;  ///< a matrix that stacks several, such as q, k and v, is this many equal ones to Muon
  double lr_factor = 1;    ///< multiplies an embedding's rate when Muon is in use
};

/// Adds a scalar to what the present training step minimises. It is plotted under its name, and stays out of the
/// reported loss. Those of one name are summed. Outside a training step it does nothing.
void add_loss(const std::string& name, const Tensor& loss);

struct TrainingLosses {
  Tensor main;
  std::map<std::string, Tensor> auxiliary;  ///< from `add_loss`
};

/// A model that predicts each next token. A subclass must supply `logits`; all else has a default. Its const functions
/// may run on several threads at once in eval mode, under NoGrad, each with its own cache.
class LanguageModel : public nn::Module {
 public:
  explicit LanguageModel(const ModelConfig& config);

  const ModelConfig& config() const { return config_; }
  virtual Device device() const;

  /// [batch, time, vocabulary] for ids [batch, time], where time is anything from 1 to the context. A position's logits
  /// must not depend on later ids.
  virtual Tensor logits(const Tensor& ids) const = 0;
  /// The cross-entropy of targets [batch, time], in nats.
  virtual Tensor loss(const Tensor& ids, const Tensor& targets, Reduction reduction = Reduction::mean) const;
  /// The same for rows that are packed with items. `positions` [batch, time] count from 0 in each row and again in each
  /// item, which must not see the others. The default gives `loss` the items as rows of their own, which pads them, and
  /// reads the positions on the host. It serves unless `packs_items`. A target of -100 does not count, as for
  /// `cross_entropy`: it is padding, or within the input of a pair.
  virtual Tensor packed_loss(const Tensor& ids, const Tensor& targets, const Tensor& positions,
                             Reduction reduction = Reduction::mean) const;
  /// Whether this model's own `packed_loss` keeps items apart, and does so on the device.
  virtual bool packs_items() const { return false; }
  /// The last position's logits [batch, vocabulary], for ids that follow the `length` tokens in the cache. The default
  /// leaves that length at 0, and so is given the whole sequence each time.
  virtual Tensor next_logits(const Tensor& ids, KvCache* cache = nullptr) const;

  /// `loss` or, for rows of items, `packed_loss` if the model `packs_items`, and otherwise each item in a row of its
  /// own.
  Tensor batch_loss(const Batch& batch, Reduction reduction = Reduction::mean) const;
  /// The mean of that, and whatever the model gave to `add_loss` meanwhile.
  TrainingLosses training_losses(const Batch& batch) const;

  /// By default a matrix with a row or a column for each token is an embedding, any other is a matrix, and the rest are
  /// `other`. Tell parameters apart with `Tensor::is`.
  virtual Role role(const Tensor& parameter) const;

  /// What a checkpoint stores, sharing the model's memory.
  virtual StateDict weights() const { return state_dict(); }
  /// Copies in what `weights` gave. Missing, extra and misshapen entries are errors.
  virtual void load_weights(const StateDict& weights) { load_state_dict(weights); }
  /// Those of `weights` that a model of another configuration may start from, to be fine-tuned.
  virtual StateDict weights_for(const ModelConfig& /*tuned*/) const { return weights(); }

  /// For the report: each layer's attention weights [batch, heads, time, time], undefined where a layer has none.
  virtual Tensors attention_weights(const Tensor& /*ids*/) const { return {}; }
  /// The kernel that attention runs on, with activations of this dtype; `automatic` if the model does not say.
  virtual AttentionKernel attention_kernel(DType /*dtype*/) const { return AttentionKernel::automatic; }
  virtual void force_attention_kernel(AttentionKernel /*kernel*/) {}
  /// Asks the model to run its blocks again during backward, instead of keeping their activations.
  virtual void checkpoint_activations(bool /*on*/) {}

 protected:
  virtual Tensor unpacked_loss(const Batch& batch, Reduction reduction) const;
  /// Gives `function` the batch's items as rows of their own, some at a time. It returns [rows, time, ...], and the
  /// result has each token's part of that in the token's place in the batch.
  Tensor on_separate_items(const Batch& batch, const std::function<Tensor(const Batch&)>& function) const;

 private:
  Tensor checked_logits(const Tensor& ids) const;

  ModelConfig config_;
};

namespace detail {
/// The elements of the parameters among `weights()`.
int64_t count_weights(const LanguageModel& model);
}  // namespace detail

}  // namespace flashgrad::gpt
