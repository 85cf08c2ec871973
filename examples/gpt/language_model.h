// The model interface that the trainer, the sampler and the reports use. docs/extending.md is the guide.
#pragma once

#include <flashgrad/kernels/attention_kernel.h>
#include <flashgrad/nn/module.h>
#include <flashgrad/ops/loss.h>

#include "data/batches.h"
#include "model/model_config.h"

namespace flashgrad::gpt {

/// A model's decoding state. It starts empty, and holds at most the model's context.
struct KvCache {
  int64_t length = 0;
  /// In a Gpt, keys and values: each [2, batch, kv heads, capacity, head size].
  Tensors layers;
  /// Each layer's recurrent state, which is cleared whenever the length is 0.
  std::vector<StateDict> states{};
  StateDict remembered{};  ///< what a Gpt's parts gave to `Pass::remember`
  int64_t capacity = 0;    ///< the tokens that a Gpt allocates for, up to its context
  /// `length` on the device. The sampler sets it when decoding one token, so that a CUDA graph can replay the step.
  Tensor position{};

  /// Forgets the tokens and keeps the keys' and values' memory.
  void clear() { length = 0; }
  /// If `tokens` exceeds the capacity, raises that to the next power of two above `tokens`.
  void reserve(int64_t tokens);
};

/// A parameter's optimizer group. A checkpoint stores the optimizers' state by group, so a run resumes only with the
/// roles that it began with.
struct Role {
  enum Kind : unsigned char {
    other,      ///< AdamW, with no weight decay
    embedding,  ///< a row for each token or position: AdamW, with weight decay unless Muon is in use
    matrix,     ///< Muon if it is in use, and otherwise AdamW; with weight decay
  };

  Kind kind = other;
  int64_t row_blocks = 1;  ///< Muon splits a fused matrix, such as qkv, into this many equal ones
  double lr_factor = 1;    ///< multiplies an embedding's rate when Muon is in use
};

/// Adds a scalar auxiliary loss to the current training step. It is trained on and plotted under its name, but is not
/// part of the reported loss. Losses of one name are summed, and every step must add the same names. Like the main
/// loss, it is averaged over micro-batches and ranks. Outside a training step's forward pass it does nothing.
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
  /// The same for sequences packed with several documents (--items), which must not attend to each other. `positions`
  /// [batch, time] restart at 0 in each row and each document. Targets of -100 are ignored: they are padding, or the
  /// input of a pair. The default reads the positions on the host, and calls `loss` with each document in a padded row
  /// of its own. An override is used only if `packs_items` returns true.
  virtual Tensor packed_loss(const Tensor& ids, const Tensor& targets, const Tensor& positions,
                             Reduction reduction = Reduction::mean) const;
  /// Return true if your `packed_loss` keeps documents apart, on the device. A run refuses a false claim.
  virtual bool packs_items() const { return false; }
  /// The last position's logits [batch, vocabulary], for ids that follow the `length` tokens in the cache. Override it
  /// to sample from a cache, and add the new tokens to `length`. The default leaves `length` at 0, and so is given the
  /// whole sequence for every token.
  virtual Tensor next_logits(const Tensor& ids, KvCache* cache = nullptr) const;

  /// Calls `loss`. A packed batch goes to `packed_loss` if the model `packs_items`, and is otherwise unpacked.
  Tensor batch_loss(const Batch& batch, Reduction reduction = Reduction::mean) const;
  /// The mean `batch_loss`, and whatever the model gave to `add_loss` while computing it.
  TrainingLosses training_losses(const Batch& batch) const;

  /// A parameter's optimizer group. By default a matrix with a dimension of the vocabulary's size is an `embedding`,
  /// any other matrix is a `matrix`, and the rest are `other`. Identify a parameter with `Tensor::is`.
  virtual Role role(const Tensor& parameter) const;

  /// The tensors that a checkpoint stores. They share the model's memory.
  virtual StateDict weights() const { return state_dict(); }
  /// Copies in what `weights` gave. Missing, extra and misshapen entries are errors.
  virtual void load_weights(const StateDict& weights) { load_state_dict(weights); }
  /// The weights from which a model with the config `tuned` starts fine-tuning.
  virtual StateDict weights_for(const ModelConfig& /*tuned*/) const { return weights(); }

  /// For the report's heat maps: each layer's attention weights [batch, heads, time, time], undefined if it has none.
  virtual Tensors attention_weights(const Tensor& /*ids*/) const { return {}; }
  /// The kernel that attention runs on, with activations of this dtype; `automatic` if the model does not say.
  virtual AttentionKernel attention_kernel(DType /*dtype*/) const { return AttentionKernel::automatic; }
  /// Gets --attention-kernel, which has no effect unless this is overridden.
  virtual void force_attention_kernel(AttentionKernel /*kernel*/) {}
  /// Gets --checkpoint-activations: recompute each block in backward, instead of keeping its activations.
  virtual void checkpoint_activations(bool /*on*/) {}

 protected:
  virtual Tensor unpacked_loss(const Batch& batch, Reduction reduction) const;
  /// Unpacks the batch into one document per row, and calls `function` on each group of rows of similar length. That
  /// returns [rows, time, ...], and the results are scattered back into the packed layout.
  Tensor on_separate_items(const Batch& batch, const std::function<Tensor(const Batch&)>& function) const;

 private:
  Tensor checked_logits(const Tensor& ids) const;

  ModelConfig config_;
};

namespace detail {
/// The number of parameters in `weights()`, without buffers.
int64_t count_weights(const LanguageModel& model);
}  // namespace detail

}  // namespace flashgrad::gpt
