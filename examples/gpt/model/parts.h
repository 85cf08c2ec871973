// The parts of a GPT. A program replaces one by deriving from it; docs/own-models.md is the guide.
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

/// What all parts share in one forward pass. In training that covers whole sequences, and in decoding the tokens after
/// those in the cache.
class Pass {
 public:
  Pass(const ModelConfig& config, const Tensor& ids, const Tensor& positions = {}, KvCache* cache = nullptr);

  Tensor ids;        ///< [batch, time]
  Tensor positions;  ///< where rows are packed with items, [batch, time], counting from 0 in each; otherwise undefined
  /// If a Stack sets it for a block, [batch, time, kv_width] to add to the values of that block's attention.
  Tensor value_embedding;

  bool decoding() const { return cache_ != nullptr; }
  /// Each token's position, on the device: `positions` if there are any, and otherwise [time].
  Tensor token_positions() const;

  // A model that calls one of these two while sampling needs the host, so a GPU cannot replay its tokens.
  /// The first token's position, which is the number of cached tokens.
  int64_t start() const;
  /// Caches something for each token, as keys are cached: from a `time` in `time_dim` to `start + time` there. Each
  /// call in a pass has its own memory, so every pass must make the same calls.
  Tensor remember(const std::string& name, const Tensor& values, int time_dim = 1) const;

 private:
  friend class AttentionInput;
  friend class Block;
  friend class Gpt;
  friend class Heads;
  friend class Part;

  /// The cache has a place for each call, so a part may run several times.
  Pass for_next_attention(int64_t layer) const;
  /// Counts this pass's tokens as cached.
  void finish() const;
  /// Grows `memory` until it holds the cached tokens and these, in a tensor that is otherwise of this shape.
  void make_room(Tensor& memory, Shape shape, int time_dim, const Tensor& values) const;
  Tensor append(const Tensor& memory, const Tensor& values, int time_dim) const;
  Tensor extend(Tensor& memory, const std::string& name, const Tensor& values, int time_dim) const;

  int64_t start_;
  Tensor new_position_;  ///< in decoding a single token, `start_` on the device
  int64_t context_;
  KvCache* cache_;
  /// How often this pass has attended, and has remembered something.
  std::shared_ptr<size_t> attended_ = std::make_shared<size_t>(0), remembered_ = std::make_shared<size_t>(0);
  size_t place_ = 0;  ///< in the cache
  int64_t layer_ = 0;
  Variant within_items_;
  Tensors* maps_ = nullptr;  ///< takes the attention weights, if they are wanted
  AttentionKernel kernel_ = AttentionKernel::automatic;
  bool recomputes_ = false;
};

/// The residual stream, [batch, time, width]. An addition waits for the norm that usually follows, so that dropout,
/// the sum and the norm are one kernel.
class Residual {
 public:
  Residual(Tensor value, double dropout) : sum_(std::move(value)), dropout_(dropout) {}

  /// Adds dropout(branch).
  void operator+=(Tensor branch);
  Residual& operator=(Tensor value);
  /// With every branch added.
  Tensor value();

 private:
  friend class Block;
  friend class Norm;
  friend class Stack;

  Tensor sum_;
  Tensor branch_;  ///< still to be added
  double dropout_;
};

/// The base's LayerNorm or RMSNorm.
class Norm : public nn::Norm {
 public:
  Norm(int64_t width, const nn::NormOptions& options, bool rms) : nn::Norm(width, options, rms) {}

  using nn::Norm::operator();
  Tensor operator()(Residual& x) const;
};

/// Where in a model a part is being built.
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

/// A module whose layers are treated as the base's are. Those from the `add_` functions below get its initialisation,
/// biases, LoRA and optimizers. Any other keeps its own initialisation, trains in full under --lora, and gets its
/// optimizer by its shape.
class Part : public nn::Module {
 public:
  explicit Part(const Site& site) : site(site), config(site.config) {}

  const Site site;
  const ModelConfig& config;

 protected:
  /// A matrix on the way in, as are `qkv` and `up`. Muon takes it for `row_blocks` equal ones, stacked.
  nn::Linear& add_input(const std::string& name, int64_t inputs, int64_t outputs, int64_t row_blocks = 1);
  /// A matrix that writes to the residual stream, as do `mix` and `down`. It starts small, or at zero.
  nn::Linear& add_output(const std::string& name, int64_t inputs, int64_t outputs);
  /// With a row for each token.
  nn::Embedding& add_embedding(const std::string& name, int64_t width);
  Norm& add_norm(const std::string& name);
  /// All of the base's attention that lies between its projections.
  Heads& add_heads();
  void set_role(const Tensor& parameter, const Role& role) const;

  // For an attention that does without `Heads`.
  /// The causal mask, the mask that keeps packed items apart, dropout, the scale and the kernel.
  AttentionOptions attention_options(const Pass& pass) const;
  /// The base's RoPE on the pass's tokens x [batch, time, heads, size], or x itself if positions are learned. Only the
  /// first `heads` are rotated, if that is given.
  Tensor rope(const Tensor& x, const Pass& pass, std::optional<int64_t> heads = {}) const;
  /// The same for tokens from position `start` on.
  Tensor rope(const Tensor& x, int64_t start, std::optional<int64_t> heads = {}) const;

  // For the library's own parts.
  const detail::Traits& traits() const;
  detail::Builder& builder() const { return *site.builder_; }
  /// Throws, naming the part, unless `result` is floating and of this shape.
  Tensor checked(const char* part, Tensor result, const Shape& shape) const;
};

// Each part is called with (), which checks the result of its `forward`. That is the function to override. The calls
// are final, so that overriding one by mistake does not compile.

/// Mixes tokens. It maps [batch, time, width] to the same shape, and must not look ahead.
class Attention : public Part {
 public:
  using Part::Part;
  virtual Tensor operator()(const Tensor& x, const Pass& pass) const final;
  virtual Tensor forward(const Tensor& x, const Pass& pass) const = 0;
};

/// Works on each token. It maps [batch, time, width] to the same shape.
class Mlp : public Part {
 public:
  using Part::Part;
  virtual Tensor operator()(const Tensor& x, const Pass& pass) const final;
  virtual Tensor forward(const Tensor& x, const Pass& pass) const = 0;
};

/// Value embeddings, --qk-norm, RoPE, the cache, and the --attention of the run.
class Heads : public Part {
 public:
  explicit Heads(const Site& site);
  /// From `projected` [batch, time, attention_width + 2 kv_width], which holds the queries, the keys and the values of
  /// `x`, to [batch, time, attention_width].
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
  nn::Linear& mix;
};

/// The base's MLP.
class FeedForward : public Mlp {
 public:
  explicit FeedForward(const Site& site);
  Tensor forward(const Tensor& x, const Pass& pass) const override;

  nn::Linear& up;
  nn::Linear& down;
};

/// One layer of the transformer.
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
  /// Its tensors are named as the block's own.
  template <class P>
  P& add_part(std::unique_ptr<P> part);
};

using Blocks = std::vector<std::reference_wrapper<const Block>>;

/// The walk through the blocks, from the embeddings to the last norm.
class Stack : public Part {
 public:
  using Part::Part;
  virtual void operator()(Residual& x, const Blocks& blocks, const Pass& pass) const final;
  virtual void forward(Residual& x, const Blocks& blocks, const Pass& pass) const;
};

/// The model's last layer, from features [..., width] to the vocabulary.
class OutputLayer {
 public:
  Tensor logits(const Tensor& features) const;
  /// A target of -100 does not count.
  Tensor cross_entropy(const Tensor& features, const Tensor& targets, Reduction reduction = Reduction::mean) const;

 private:
  friend class Gpt;
  OutputLayer(Tensor weight, int64_t vocabulary, bool saves_memory)
      : weight_(std::move(weight)), vocabulary_(vocabulary), saves_memory_(saves_memory) {}
  bool has_room_for_logits(int64_t tokens) const;

  Tensor weight_;  ///< with more rows than there are tokens, since a round number is faster
  int64_t vocabulary_;
  bool saves_memory_;
};

/// What training minimises: a scalar, from the features [batch, time, width] that the last norm gave. Validation always
/// takes the cross-entropy, so that runs stay comparable.
class Loss : public Part {
 public:
  using Part::Part;
  virtual Tensor operator()(const Tensor& features, const OutputLayer& output, const Batch& batch) const final;
  virtual Tensor forward(const Tensor& features, const OutputLayer& output, const Batch& batch) const;
};

}  // namespace flashgrad::gpt
