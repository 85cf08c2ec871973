// Custom attention between a layer's projections, and the registry behind --attention. docs/extending.md is the guide.
#pragma once

#include "model/parts.h"

namespace flashgrad::gpt {

/// The inputs of one attention layer. In training they cover whole sequences; in decoding, only the new tokens, so
/// whatever else a layer needs of earlier ones must come from `k`, `v`, `remember` or `state`.
///
/// Those four and `start` read the position on the host. A layer that calls one still samples correctly, but without a
/// CUDA graph.
class AttentionInput {
 public:
  Tensor x;    ///< the layer's normalised input, [batch, time, width]
  Tensor qkv;  ///< [batch, time, heads + 2 kv_heads, size], with any RoPE applied
  int64_t heads;
  /// The causal mask, dropout, the kernel, the layer's `variant()`, and the mask that keeps packed items apart.
  AttentionOptions options;

  /// [batch, heads, time, size]
  Tensor q() const;
  /// [batch, kv_heads, start + time, size]: the cached tokens', followed by the new tokens'.
  Tensor k() const;
  Tensor v() const;
  /// [batch, kv_heads, time, size]: the new tokens' only. A layer that uses only these allocates no KV cache.
  Tensor new_k() const;
  Tensor new_v() const;

  bool decoding() const { return pass_.decoding(); }
  /// The first token's position, which is 0 in training.
  int64_t start() const { return pass_.start(); }
  /// [batch, time]: each token's position within its own document, if sequences are packed (--items). Otherwise
  /// undefined. A recurrent layer should reset its state where this is 0.
  const Tensor& item_positions() const { return pass_.positions; }
  /// Named tensors that a recurrent layer carries from one decoding call to the next. It is empty at position 0, and so
  /// always in training. A cache that holds a state cannot be rewound, except to length 0.
  StateDict& state() const;
  /// A KV cache for your own tensors: takes [batch, any, time, ...], and returns [batch, any, start + time, ...].
  Tensor remember(const std::string& name, const Tensor& values) const;

  /// Whether the report wants attention weights [batch, heads, time, time] for its heat maps. `set_map` is optional.
  bool wants_map() const { return pass_.maps_ != nullptr; }
  void set_map(const Tensor& weights) const;

  // For the library's own use.
  AttentionInput(Tensor x, Tensor qkv, int64_t heads, AttentionOptions options, Pass pass)
      : x(std::move(x)), qkv(std::move(qkv)), heads(heads), options(std::move(options)), pass_(std::move(pass)) {}

 private:
  friend class Heads;
  friend class LayerAttention;

  int64_t kv_heads() const { return (qkv.size(2) - heads) / 2; }
  bool has_state() const;
  /// This layer's KV cache, grown to hold the new tokens.
  const Tensor& cache() const;
  /// Decodes one token: caches its key and value, and attends. Pass `rope` if `qkv` has not been rotated yet.
  Tensor attend_with_cache(const std::optional<RotaryOptions>& rope = {}) const;
  Tensor with_cached(int64_t index, const Tensor& values) const;

  Pass pass_;
  mutable StateDict scratch_;
};

/// From [batch, heads, time, size] to [batch, time, heads * size].
Tensor join_heads(const Tensor& x);

/// One layer's causal attention. Parameters that it declares are trained and stored with the model.
class LayerAttention : public nn::Module {
 public:
  /// FlexAttention's score_mod and mask_mod, run inside the fused kernel. It is called in each forward pass, and the
  /// causal mask is applied as well. Positions count from the start of the row, so with packed documents use only their
  /// differences. Sampling runs without a CUDA graph if a variant reads the number of keys, or has an index that may be
  /// out of range; `clamp` the index to avoid that.
  virtual Variant variant() const { return {}; }
  /// Returns [batch, time, width], which goes to the output projection. The default runs flash attention, and keeps the
  /// KV cache when decoding.
  virtual Tensor attend(const AttentionInput& in) const;
  /// The optimizer group of each of this layer's parameters.
  virtual Role role(const Tensor& /*parameter*/) const { return {Role::other}; }
};

/// A layer that overrides only `variant`. Nothing else reads its q and k, so decoding fuses RoPE into the kernel.
class VariantAttention : public LayerAttention {
 public:
  Tensor attend(const AttentionInput& in) const final { return LayerAttention::attend(in); }
};

/// A LayerAttention with nothing to learn.
std::unique_ptr<LayerAttention> fixed_attention(Variant variant);

/// What an AttentionKind's `make` is given.
struct AttentionSite {
  ModelConfig config;
  int64_t layer = 0;
  double argument = 0;  ///< the number after the colon, as in "window:128"
};

/// The positive number after the colon in a name such as "window:128".
struct AttentionArgument {
  std::string label;   ///< for the help; empty if the name takes no number
  bool whole = false;  ///< whether it must be an integer
  std::optional<double> by_default;
};

struct AttentionKind {
  std::string name;
  AttentionArgument argument;
  std::string help;
  std::function<std::unique_ptr<LayerAttention>(const AttentionSite&)> make;
  std::vector<Setting> settings{};

  /// As in "window:N" or "softcap[:CAP]".
  std::string usage() const;
};

/// Call it before any thread builds a model. It replaces a built-in attention of the same name, and throws if a name is
/// registered twice. It returns true, so that it can initialise a variable at file scope.
bool register_attention(AttentionKind kind);
/// The built-in ones, and then those that were registered.
std::vector<AttentionKind> attention_kinds();

std::unique_ptr<LayerAttention> make_attention(const ModelConfig& config, int64_t layer);

namespace detail {
/// The number in an --attention such as "window:128". Throws, with the choices, unless a kind takes that text.
double attention_argument(const std::string& text);
}  // namespace detail

}  // namespace flashgrad::gpt
