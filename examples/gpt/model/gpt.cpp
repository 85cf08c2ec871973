// The GPT, from token ids to the loss:
//
//   x = embed(ids)                       [batch, time, width]
//   for each block:
//     x += attention(norm(x))
//     x += mlp(norm(x))
//   loss = cross_entropy(output_layer(norm(x)), targets)
//
// Our three architectures differ only in their `traits`. builder.cpp puts one together, and draws its weights.
//
//            norm       positions  MLP      output layer  first weights
//   gpt2     LayerNorm  learned    GELU     tied          0.02; less for those that write to the residual stream
//   modern   RMSNorm    RoPE       ReLU^2   its own       0.5 / sqrt(width); those start at 0
//   llama    RMSNorm    RoPE       SwiGLU   either        as modern
//
// Each `forward` below is what a program overrides to try an idea. Calling a part, as in `mlp(x, pass)`, runs its
// `forward` and checks the result's shape. A Pass holds the ids and, when sampling, the KV cache. A Site tells a part
// the config, and which layer it is in.
#include <flashgrad/flashgrad.h>

#include "../attention_registry.h"
#include "../model.h"
#include "architectures.h"

namespace flashgrad::gpt {

// The model

Tensor Gpt::embed(const Pass& pass) const {
  const Fusion fusion(false);  // Ops fuse by default. For these few, that is not worth compiling a kernel.
  Tensor x = (*tokens_)(pass.ids);
  // A row may be packed with several short texts, or "items". Each then counts its positions from 0.
  if (positions_ != nullptr) x = x + (*positions_)(pass.token_positions());
  if (builder_->traits.normalizes_embeddings) x = rms_norm(x);
  return dropout(x, config().dropout, training());
}

/// All but the output layer: [batch, time, width].
Tensor Gpt::features(const Pass& pass) const {
  // A pretrained model that is kept in 16 bits, for sampling or under LoRA, also computes in them.
  std::optional<Autocast> autocast;
  if (const DType dtype = tokens_->weight.dtype(); element_size(dtype) == 2) autocast.emplace(dtype);

  // The residual stream is no plain tensor, so that dropout, the sum and the next norm can be one kernel.
  Residual x(embed(pass), /*dropout of each branch=*/training() ? config().dropout : 0);
  (*stack_)(x, blocks_, pass);
  pass.finish();  // The cache now holds these tokens too.
  return (*norm_)(x);
}

/// With a large vocabulary and little memory, its cross-entropy makes the logits a chunk at a time.
OutputLayer Gpt::output_layer() const {
  const Tensor& weight = head_ != nullptr ? head_->weight : tokens_->weight;  // GPT-2 ties it to the embedding.
  return {weight, config().vocabulary, checkpoint_activations_};
}

/// The logits, as for sampling.
Tensor Gpt::operator()(const Tensor& ids, KvCache* cache) const {
  return output_layer().logits(features(begin_pass(ids, {}, cache)));
}

/// What training and evaluation call. `positions` is defined only for rows that are packed with items.
Tensor Gpt::packed_loss(const Tensor& ids, const Tensor& targets, const Tensor& positions, Reduction reduction) const {
  return loss_of(features(begin_pass(ids, positions)), {ids, targets, positions}, reduction);
}

/// `loss_` is the Loss below, or a program's own. That serves only in training, so validation losses stay comparable.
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

// Attention. `add_input` and `add_output` make linear layers from a name, the inputs and the outputs. `attention_width`
// is heads * head_size, and `kv_width` is less if several query heads share a key head. Muon treats a layer as
// `row_blocks` equal matrices: here 3, for q, k and v, unless q is several times as large as k.

SelfAttention::SelfAttention(const Site& site)
    : Attention(site),
      qkv(add_input("qkv", config.width, config.attention_width() + 2 * config.kv_width(),
                    /*row_blocks=*/config.heads / config.key_heads() + 2)),
      heads(add_heads()),
      mix(add_output("mix", config.attention_width(), config.width)) {}

Tensor SelfAttention::forward(const Tensor& x, const Pass& pass) const { return mix(heads(x, qkv(x), pass)); }

/// `x` is passed on only for the kinds of attention that compute a gate from it.
Tensor Heads::operator()(const Tensor& x, const Tensor& projected, const Pass& pass) const {
  // The heads of the queries, the keys and the values stay side by side, which is how the kernel takes them.
  checked("query, key and value projections", projected,
          {x.size(0), x.size(1), config.attention_width() + 2 * config.kv_width()});
  Tensor qkv = unflatten(projected, 2, {-1, config.head_size()});  // [batch, time, heads of q + k + v, head_size]
  qkv = with_qk_norm_and_value_embedding(qkv, pass);               // Both are off by default.
  // The options hold the causal mask, dropout, and a mask that keeps packed items from seeing each other.
  AttentionInput in{x, qkv, config.heads, options(pass), pass.for_next_attention(site.layer)};
  // For a token that is being sampled, all that follows is one kernel.
  if (pass.new_position_.defined() && is_only_variant_) return in.attend_with_cache(traits().rope);

  // RoPE rotates q and k. Scores then depend only on distances, so packed items need no positions of their own.
  if (traits().rope) in.qkv = rope(qkv, pass, /*heads=*/config.heads + config.key_heads());
  // softmax(q k^T / sqrt(head_size)) v as flash attention, unless --attention chooses another kind.
  const Tensor attended = kind_.attend(in);
  return checked("--attention", attended, {x.size(0), x.size(1), config.attention_width()});
}

// The MLP

FeedForward::FeedForward(const Site& site)
    : Mlp(site),
      up(traits().has_gated_mlp() ? add_input("up", config.width, 2 * config.hidden_width(), /*row_blocks=*/2)
                                  : add_input("up", config.width, config.hidden_width())),
      down(add_output("down", config.hidden_width(), config.width)) {}

Tensor FeedForward::forward(const Tensor& x, const Pass& /*pass*/) const {
  const Activation activation = traits().activation;
  // The same as below, with the activation inside the matmuls' kernels, which know nothing of LoRA.
  if (config.lora == 0) return feed_forward(x, up.weight, down.weight, {activation, up.bias, down.bias});
  if (activation == Activation::gelu) return down(gelu(up(x)));
  if (activation == Activation::relu_squared) return down(relu_squared(up(x)));
  const Tensors halves = chunk(up(x), 2, -1);  // SwiGLU
  return down(silu(halves[0]) * halves[1]);
}

}  // namespace flashgrad::gpt
