// What happens between a layer's projections, and the names that --attention takes. docs/own-models.md is the guide.
#pragma once

#include "model/parts.h"

namespace flashgrad::gpt {

/// What a layer attends with. In training it is a whole sequence; in decoding, the tokens after those in the cache.
/// `k`, `v`, `start`, `state` and `remember` need the host, so a GPU cannot replay the tokens of a layer that calls
/// one.
class AttentionInput {
 public:
  Tensor x;    ///< the layer's normalised input, [batch, time, width]
  Tensor qkv;  ///< [batch, time, heads + 2 kv_heads, size], with any RoPE applied
  int64_t heads;
  /// The causal mask, dropout, the kernel, the layer's `variant()`, and the mask that keeps packed items apart.
  AttentionOptions options;

  /// [batch, heads, time, size]
  Tensor q() const;
  /// [batch, kv_heads, start + time, size]: those of the cached tokens, and then these.
  Tensor k() const;
  Tensor v() const;
  /// [batch, kv_heads, time, size]: these tokens' alone. A layer that asks for no others needs no memory for them.
  Tensor new_k() const;
  Tensor new_v() const;

  bool decoding() const { return pass_.decoding(); }
  /// The first token's position.
  int64_t start() const { return pass_.start(); }
  /// Where rows are packed with items, [batch, time], counting from 0 in each item. Otherwise undefined.
  const Tensor& item_positions() const { return pass_.positions; }
  /// What the layer left here for the cached tokens. It is empty at position 0, and so always in training.
  StateDict& state() const;
  /// Caches a value for each token as keys are cached: from [batch, any, time, ...] to [batch, any, start + time, ...].
  Tensor remember(const std::string& name, const Tensor& values) const;

  /// Whether the report asks for this layer's weights [batch, heads, time, time]. A layer need not give any.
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
  /// This layer's keys and values, with room for the new tokens.
  const Tensor& cache() const;
  /// In decoding a single token: caches its key and value, and attends. `rope` is for a `qkv` that still lacks it.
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
  /// A change to the scores or the mask, asked for in each forward pass. The causal mask is applied as well.
  virtual Variant variant() const { return {}; }
  /// [batch, time, width], which the block then projects. The default runs the fused kernel, and keeps the cache.
  virtual Tensor attend(const AttentionInput& in) const;
  /// Asked for each of this layer's parameters.
  virtual Role role(const Tensor& /*parameter*/) const { return {Role::other}; }
};

/// A layer that only has a `variant`. Nothing else sees its queries and keys, so in sampling, RoPE joins its kernel.
class VariantAttention : public LayerAttention {
 public:
  Tensor attend(const AttentionInput& in) const final { return LayerAttention::attend(in); }
};

/// A LayerAttention with nothing to learn.
std::unique_ptr<LayerAttention> fixed_attention(Variant variant);

/// The layer for which a LayerAttention is wanted.
struct AttentionSite {
  ModelConfig config;
  int64_t layer = 0;
  double argument = 0;
};

/// The positive number after the colon in a name such as "window:128".
struct AttentionArgument {
  std::string label;  ///< for the help; empty if the name takes no number
  bool whole = false;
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

/// Call it before any thread builds a model. It replaces any of ours that has the same name. It returns true, so that
/// it can initialise a variable at file scope.
bool register_attention(AttentionKind kind);
/// Ours, and then those that were registered.
std::vector<AttentionKind> attention_kinds();

std::unique_ptr<LayerAttention> make_attention(const ModelConfig& config, int64_t layer);

namespace detail {
/// The number in an --attention such as "window:128". Throws, with the choices, unless a kind takes that text.
double attention_argument(const std::string& text);
}  // namespace detail

}  // namespace flashgrad::gpt
