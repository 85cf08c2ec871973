// The replaceable parts of a GPT: attention, the MLP, the block, the stack of blocks and the loss. A program derives
// from one, overrides `forward`, and passes it to `register_model`. "The base" is the built-in architecture that it
// modifies. gpt.cpp has the default `forward`s, and docs/extending.md is the guide.
//
// On a GPU the training step is captured as a CUDA graph, so `forward` must not read tensor values on the host, or
// behave differently from step to step. Keep any state, such as a step count, in a `buffer`.
#pragma once

#include <flashgrad/nn/layers.h>
#include <flashgrad/ops/attention.h>

#include "../language_model.h"

namespace flashgrad::gpt {

class Heads;
class LayerAttention;
namespace detail {
class Builder;
struct Traits;
}  // namespace detail

/// The inputs that all parts share in one forward pass. In training it covers whole sequences; in decoding, only the
/// tokens that are not yet in the KV cache.
class Pass {
 public:
  Pass(const ModelConfig& config, const Tensor& ids, const Tensor& positions = {}, KvCache* cache = nullptr);

  Tensor ids;  ///< [batch, time]
  /// [batch, time]: each token's position in its own document, if sequences are packed (--items), or else undefined.
  Tensor positions;
  /// Optional, [batch, time, kv_width]: added to the values in a block's attention. A Stack sets it in the copy of the
  /// Pass that it gives that block.
  Tensor value_embedding;

  bool decoding() const { return cache_ != nullptr; }
  /// Each token's position, on the device: `positions` if that is defined, and otherwise [time]. Safe in a CUDA graph.
  Tensor token_positions() const;

  // These two read the position on the host. A model that calls them still samples correctly, but without a CUDA graph.
  // A part that reads some other host value that changes from token to token must call `needs_host`.
  /// The first token's position: the number of cached tokens, and 0 in training.
  int64_t start() const;
  /// A KV cache for your own tensors. In decoding, it appends `values` along `time_dim`, and returns all `start + time`
  /// tokens; in training, it returns `values`. Entries are matched by call order, so every forward pass must make the
  /// same calls in the same order.
  Tensor remember(const std::string& name, const Tensor& values, int time_dim = 1) const;

 private:
  friend class AttentionInput;
  friend class Block;
  friend class Gpt;
  friend class Heads;
  friend class Part;

  /// A copy that points at the cache's next slot. Slots are per call, not per layer, so a part may run several times.
  Pass for_next_attention(int64_t layer) const;
  /// Adds this pass's tokens to the cache's length.
  void finish() const;
  /// Grows `memory` along `time_dim` to hold the cached tokens and the new ones. `shape` gives the other dimensions.
  void grow(Tensor& memory, Shape shape, int time_dim, const Tensor& values) const;
  Tensor append(const Tensor& memory, const Tensor& values, int time_dim) const;
  Tensor extend(Tensor& memory, const std::string& name, const Tensor& values, int time_dim) const;

  int64_t start_;
  Tensor new_position_;  ///< in decoding a single token, `start_` on the device
  int64_t context_;
  KvCache* cache_;
  /// How many attention calls and `remember` calls this pass has made. Its copies share the counts.
  std::shared_ptr<size_t> attended_ = std::make_shared<size_t>(0), remembered_ = std::make_shared<size_t>(0);
  size_t slot_ = 0;  ///< the index into the cache's layers
  int64_t layer_ = 0;
  Variant within_items_;
  Tensors* maps_ = nullptr;  ///< receives the attention weights, if the report wants them
  AttentionKernel kernel_ = AttentionKernel::automatic;
  bool recomputes_ = false;
};

/// The residual stream, [batch, time, width]. `+=` is deferred until the norm that usually follows, so that dropout,
/// the addition and the norm run as one built-in kernel. Plain tensors would fuse only through a JIT-compiled kernel,
/// and compiling that takes longer than the smallest preset trains.
class Residual {
 public:
  Residual(Tensor value, double dropout) : sum_(std::move(value)), dropout_(dropout) {}

  /// Adds dropout(branch).
  void operator+=(Tensor branch);
  Residual& operator=(Tensor value);
  /// The stream as a plain tensor, with any deferred addition done.
  Tensor value();

 private:
  friend class Block;
  friend class Norm;
  friend class Stack;

  Tensor sum_;
  Tensor branch_;  ///< the deferred addend
  double dropout_;
};

/// The base's LayerNorm or RMSNorm.
class Norm : public nn::Norm {
 public:
  Norm(int64_t width, const nn::NormOptions& options, bool rms) : nn::Norm(width, options, rms) {}

  using nn::Norm::operator();
  Tensor operator()(Residual& x) const;
};

/// What a part's constructor is given: the model's config, and which layer the part is in.
class Site {
 public:
  const ModelConfig& config;
  int64_t layer;  ///< 0 outside the blocks

 private:
  friend class Part;
  friend class detail::Builder;
  enum Place : unsigned char { attention, mlp, elsewhere };

  Site(std::shared_ptr<detail::Builder> builder, const ModelConfig& config, int64_t layer, Place place)
      : config(config), layer(layer), builder_(std::move(builder)), place_(place) {}

  std::shared_ptr<detail::Builder> builder_;
  Place place_;
};

/// The base class of all parts. Layers made by the `add_` functions below get the base's initialisation, biases, LoRA
/// and optimizer groups. Those made by Module's `add` or `parameter` keep their own initialisation, train in full under
/// --lora, and get a Role by their shape.
///
/// Call a layer instead of reading its `weight`, which would leave out the LoRA update. A block, its attention and its
/// MLP share one namespace in the state dict, so their layers' names must differ.
class Part : public nn::Module {
 public:
  explicit Part(const Site& site) : site(site), config(site.config) {}

  const Site site;
  const ModelConfig& config;

 protected:
  /// An input projection, like `qkv` and `up`. Muon treats it as `row_blocks` equal matrices stacked by rows.
  nn::Linear& add_input(const std::string& name, int64_t inputs, int64_t outputs, int64_t row_blocks = 1);
  /// An output projection, which writes to the residual stream, like `mix` and `down`. It starts small, or at zero.
  nn::Linear& add_output(const std::string& name, int64_t inputs, int64_t outputs);
  /// A token embedding, [vocabulary, width], initialised and trained like the base's.
  nn::Embedding& add_embedding(const std::string& name, int64_t width);
  /// A norm like the base's, over the model's width. It is frozen under --lora.
  Norm& add_norm(const std::string& name);
  /// The base's attention without its projections; see `Heads`.
  Heads& add_heads();
  /// Overrides the optimizer group that a parameter would get by its shape.
  void set_role(const Tensor& parameter, const Role& role) const;

  // For an Attention that calls `flashgrad::attention` itself, instead of using `Heads`.
  /// The causal mask, the mask that keeps packed items apart, dropout, the scale and the kernel.
  AttentionOptions attention_options(const Pass& pass) const;
  /// Applies the base's RoPE to the pass's tokens x [batch, time, heads, size]; returns x if the base has learned
  /// positions. If `heads` is given, only that many leading heads are rotated. Safe in a CUDA graph.
  Tensor rope(const Tensor& x, const Pass& pass, std::optional<int64_t> heads = {}) const;
  /// The same for other tokens than the pass's, whose first position is `start`.
  Tensor rope(const Tensor& x, int64_t start, std::optional<int64_t> heads = {}) const;

  // For the library's own parts.
  const detail::Traits& traits() const;
  detail::Builder& builder() const { return *site.builder_; }
  /// Returns `result`, or throws with the part's name unless it is a floating-point tensor of this shape.
  Tensor checked(const char* part, Tensor result, const Shape& shape) const;
};

// Override a part's `forward`, and call the part with (), which runs `forward` and checks the result's shape.
// `operator()` is final, so that overriding it by mistake does not compile.

/// Attention with its projections, from [batch, time, width] to the same shape. It must be causal.
class Attention : public Part {
 public:
  using Part::Part;
  virtual Tensor operator()(const Tensor& x, const Pass& pass) const final;
  virtual Tensor forward(const Tensor& x, const Pass& pass) const = 0;
};

/// The MLP, from [batch, time, width] to the same shape.
class Mlp : public Part {
 public:
  using Part::Part;
  virtual Tensor operator()(const Tensor& x, const Pass& pass) const final;
  virtual Tensor forward(const Tensor& x, const Pass& pass) const = 0;
};

/// All that is between attention's projections: value embeddings, --qk-norm, RoPE, the KV cache and --attention.
class Heads : public Part {
 public:
  explicit Heads(const Site& site);
  /// `projected` [batch, time, attention_width + 2 kv_width] is the QKV projection of `x`. Returns [batch, time,
  /// attention_width], ready for the output projection.
  Tensor operator()(const Tensor& x, const Tensor& projected, const Pass& pass) const;
  AttentionOptions options(const Pass& pass) const;

 private:
  Tensor with_qk_norm_and_value_embedding(const Tensor& qkv, const Pass& pass) const;

  nn::RMSNorm* q_norm_;
  nn::RMSNorm* k_norm_;
  LayerAttention& kind_;
  bool is_only_variant_;
};

/// The base's attention.
class SelfAttention : public Attention {
 public:
  explicit SelfAttention(const Site& site);
  Tensor forward(const Tensor& x, const Pass& pass) const override;

  nn::Linear& qkv;
  Heads& heads;
  nn::Linear& mix;  ///< the output projection
};

/// The base's MLP.
class FeedForward : public Mlp {
 public:
  explicit FeedForward(const Site& site);
  Tensor forward(const Tensor& x, const Pass& pass) const override;

  nn::Linear& up;
  nn::Linear& down;
};

/// One layer of the transformer. --checkpoint-activations runs its `forward` twice in a step, so update any buffer
/// inside `once_per_forward`. A block whose result depends on a buffer that it updates cannot take that flag.
class Block : public Part {
 public:
  explicit Block(const Site& site);
  virtual void operator()(Residual& x, const Pass& pass) const final;
  virtual void forward(Residual& x, const Pass& pass) const;

  Norm& norm1;
  Attention& attention;
  Norm& norm2;
  Mlp& mlp;

 private:
  /// Adds the part as an unnamed child, so that the names in a checkpoint and the order of the optimizer's state do not
  /// depend on how a block is divided into parts.
  template <class P>
  P& add_part(std::unique_ptr<P> part);
};

using Blocks = std::vector<std::reference_wrapper<const Block>>;

/// The loop over the blocks, from the embeddings to the final norm. Override it to add skips or to share layers.
class Stack : public Part {
 public:
  using Part::Part;
  virtual void operator()(Residual& x, const Blocks& blocks, const Pass& pass) const final;
  virtual void forward(Residual& x, const Blocks& blocks, const Pass& pass) const;
};

/// The LM head, from features [..., width] to logits over the vocabulary.
class OutputLayer {
 public:
  Tensor logits(const Tensor& features) const;
  /// Targets of -100 are ignored.
  Tensor cross_entropy(const Tensor& features, const Tensor& targets, Reduction reduction = Reduction::mean) const;

 private:
  friend class Gpt;
  OutputLayer(Tensor weight, int64_t vocabulary, bool saves_memory)
      : weight_(std::move(weight)), vocabulary_(vocabulary), saves_memory_(saves_memory) {}
  bool logits_fit_in_memory(int64_t tokens) const;

  Tensor weight_;  ///< padded with extra rows, since matmuls are faster at round sizes
  int64_t vocabulary_;
  bool saves_memory_;
};

/// The training loss: a scalar, from the features [batch, time, width] after the final norm. Validation always uses
/// plain cross-entropy, so that runs stay comparable.
class Loss : public Part {
 public:
  using Part::Part;
  virtual Tensor operator()(const Tensor& features, const OutputLayer& output, const Batch& batch) const final;
  virtual Tensor forward(const Tensor& features, const OutputLayer& output, const Batch& batch) const;
};

}  // namespace flashgrad::gpt
