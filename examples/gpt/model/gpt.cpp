// The GPT, from token ids to the loss:
//
//   x = embed(ids)                       [batch, time, width]
//   for each block:
//     x += attention(norm(x))
//     x += mlp(norm(x))
//   loss = cross_entropy(output_layer(norm(x)), targets)
//
// Our three architectures differ only in their `traits`: the kind of norm, of positions and of MLP, and how large the
// first weights are. Each `forward` below is what a program overrides to try an idea. Calling a part, as in
// `mlp(x, pass)`, runs its `forward` and checks the result's shape. A Pass holds the ids and any KV cache.
#include <flashgrad/flashgrad.h>

#include "../attention_registry.h"
#include "../model.h"
#include "architectures.h"

namespace flashgrad::gpt {

// The model

Tensor Gpt::embed(const Pass& pass) const {
  const Fusion off(false);  // Fusing these few ops would gain less than compiling their kernel costs.
  Tensor x = (*tokens_)(pass.ids);
  if (positions_ != nullptr) {
    // A row may be packed with several short texts, or "items". Each then counts its positions from 0.
    const int64_t end = pass.start + pass.ids.size(1);
    x = x + (*positions_)(pass.positions.defined() ? pass.positions : arange(pass.start, end, 1, {.device = device()}));
  }
  if (builder_->traits.normalizes_embeddings) x = rms_norm(x);
  return dropout(x, config().dropout, training());
}

/// All but the output layer: [batch, time, width].
Tensor Gpt::features(const Pass& pass) const {
  // A pretrained model may be kept in 16 bits, with LoRA's float32 factors beside it.
  std::optional<Autocast> as_the_weights;
  if (const DType dtype = tokens_->weight.dtype(); element_size(dtype) == 2) as_the_weights.emplace(dtype);

  Residual x(embed(pass), training() ? config().dropout : 0);
  (*stack_)(x, blocks_, pass);
  pass.finish();
  return (*norm_)(x);
}

OutputLayer Gpt::output_layer() const {
  const Tensor& weight = head_ != nullptr ? head_->weight : tokens_->weight;  // GPT-2 ties it to the embedding.
  return {weight, config().vocabulary, checkpoint_activations_};
}

Tensor Gpt::operator()(const Tensor& ids, KvCache* cache) const {
  return output_layer().logits(features(begin_pass(ids, {}, cache)));
}

Tensor Gpt::loss(const Tensor& ids, const Tensor& targets, Reduction reduction) const {
  return loss_of(features(begin_pass(ids)), {ids, targets}, reduction);
}

/// A program's own Loss serves only in training, so that validation losses stay comparable.
Tensor Gpt::loss_of(const Tensor& features, const Batch& batch, Reduction reduction) const {
  if (training() && reduction == Reduction::mean) return (*loss_)(features, output_layer(), batch);
  return output_layer().cross_entropy(features, batch.targets, reduction);
}

Tensor Loss::forward(const Tensor& features, const OutputLayer& output, const Batch& batch) const {
  return output.cross_entropy(features, batch.targets);
}

// The blocks

void Stack::forward(Residual& x, const Blocks& blocks, const Pass& pass) const {
  for (const Block& block : blocks) block(x, pass);
}

/// A Residual's += also applies dropout to what it adds.
void Block::forward(Residual& x, const Pass& pass) const {
  x += attention(norm1(x), pass);
  x += mlp(norm2(x), pass);
}

// Attention. `add_input` and `add_output` make linear layers from a name, the inputs and the outputs. Those that write
// to the residual stream start smaller. A last argument tells Muon how many matrices a layer stacks.

SelfAttention::SelfAttention(const Site& site)
    : Attention(site),
      qkv(add_input("qkv", config.width, config.attention_width() + 2 * config.kv_width(),
                    config.heads / config.key_heads() + 2)),
      heads(add_heads()),
      mix(add_output("mix", config.attention_width(), config.width)) {}

Tensor SelfAttention::forward(const Tensor& x, const Pass& pass) const { return mix(heads(x, qkv(x), pass)); }

/// `x` is passed on only for the kinds of attention that compute a gate from it.
Tensor Heads::operator()(const Tensor& x, const Tensor& projected, const Pass& pass) const {
  // The heads of the queries, the keys and the values stay side by side, which is how the kernel takes them.
  const int64_t size = config.head_size();
  checked("query, key and value projections", projected,
          {x.size(0), x.size(1), config.attention_width() + 2 * config.kv_width()});
  Tensor qkv = unflatten(projected, 2, {-1, size});
  if (config.qk_norm || pass.value_embedding.defined()) {
    const Tensors each = split(qkv, {config.heads, config.key_heads(), config.key_heads()}, 2);
    const Tensor q = config.qk_norm ? (*q_norm_)(each[0]) : each[0];
    const Tensor k = config.qk_norm ? (*k_norm_)(each[1]) : each[1];
    Tensor v = each[2];
    if (pass.value_embedding.defined())
      v = v + flashgrad::to(unflatten(pass.value_embedding, 2, {-1, size}), v.dtype());
    qkv = cat({q, k, v}, 2);
  }
  qkv = rope(qkv, pass.start, config.heads + config.key_heads());  // It turns q and k, unless positions are learned.

  // By default softmax(q k^T / sqrt(size)) v with a causal mask, as flash attention. --attention chooses another.
  const Tensor attended = layer_.attend({x, qkv, config.heads, options(pass), pass});
  return checked("--attention", attended, {x.size(0), x.size(1), config.attention_width()});
}

// The MLP

FeedForward::FeedForward(const Site& site)
    : Mlp(site),
      up(traits().gated_mlp ? add_input("up", config.width, 2 * config.hidden_width(), 2)
                            : add_input("up", config.width, config.hidden_width())),
      down(add_output("down", config.hidden_width(), config.width)) {}

Tensor FeedForward::forward(const Tensor& x, const Pass& /*pass*/) const {
  if (traits().gated_mlp) {  // SwiGLU
    const Tensors halves = chunk(up(x), 2, -1);
    return down(silu(halves[0]) * halves[1]);
  }
  const Activation activation = traits().activation;
  if (config.lora > 0) return down(activation == Activation::gelu ? gelu(up(x)) : relu_squared(up(x)));
  // The same as the line above, with the activation inside the matmuls' kernels.
  return feed_forward(x, up.weight, down.weight, {activation, up.bias, down.bias});
}

}  // namespace flashgrad::gpt
