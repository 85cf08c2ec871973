// The GPT, from token ids to the loss:
//
//   x = embed(ids)                       [batch, time, width]
//   for each block:
//     x += attention(norm(x))
//     x += mlp(norm(x))
//   loss = cross_entropy(output_layer(norm(x)), targets)
//
// The three architectures are this one model with different `traits`. builder.cpp assembles and initialises it.
//
//            norm       positions  MLP      output layer  std of the initial weights
//   gpt2     LayerNorm  learned    GELU     tied          0.02; output projections 0.02 / sqrt(2 * layers)
//   modern   RMSNorm    RoPE       ReLU^2   untied        0.5 / sqrt(width); output projections 0
//   llama    RMSNorm    RoPE       SwiGLU   either        as modern
//
// `width` is nanoGPT's n_embd, and `context` its block_size.
//
// To try an idea, a program overrides one `forward` below. Calling a part, as in `mlp(x, pass)`, runs its `forward` and
// checks the result's shape. A Pass holds what one forward pass shares: the ids and, when sampling, the KV cache. A
// Site gives a part's constructor the config and its layer's index.
#include <flashgrad/flashgrad.h>

#include "../attention_registry.h"
#include "../model.h"
#include "architectures.h"

namespace flashgrad::gpt {

// The model

Tensor Gpt::embed(const Pass& pass) const {
  const Fusion fusion(false);  // Elementwise ops fuse by default, but these few are not worth a JIT compile.
  Tensor x = (*tokens_)(pass.ids);
  // A sequence may be packed with several short documents ("items"). Positions restart at 0 in each.
  if (positions_ != nullptr) x = x + (*positions_)(pass.token_positions());
  if (builder_->traits.normalizes_embeddings) x = rms_norm(x);
  return dropout(x, config().dropout, training());
}

/// The final hidden states, [batch, time, width]: everything before the output layer.
Tensor Gpt::features(const Pass& pass) const {
  // Pretrained weights may be kept in 16 bits, for sampling or under LoRA. The activations then use that dtype too.
  std::optional<Autocast> autocast;
  if (const DType dtype = tokens_->weight.dtype(); element_size(dtype) == 2) autocast.emplace(dtype);

  // A Residual defers each addition, so that dropout, the addition and the next norm run as one kernel.
  Residual x(embed(pass), /*dropout of each branch=*/training() ? config().dropout : 0);
  (*stack_)(x, blocks_, pass);
  pass.finish();  // The cache now holds these tokens too.
  return (*norm_)(x);
}

/// The LM head. If a large vocabulary's logits would not fit in memory, its cross-entropy computes them in chunks.
OutputLayer Gpt::output_layer() const {
  const Tensor& weight = head_ != nullptr ? head_->weight : tokens_->weight;  // GPT-2 ties it to the embedding.
  return {weight, config().vocabulary, checkpoint_activations_};
}

/// The logits, as for sampling.
Tensor Gpt::operator()(const Tensor& ids, KvCache* cache) const {
  return output_layer().logits(features(begin_pass(ids, {}, cache)));
}

/// What training and evaluation call. `positions` is defined only for sequences that are packed with documents.
Tensor Gpt::packed_loss(const Tensor& ids, const Tensor& targets, const Tensor& positions, Reduction reduction) const {
  return loss_of(features(begin_pass(ids, positions)), {ids, targets, positions}, reduction);
}

/// `loss_` is the Loss below, or a program's own. Validation skips it, so that its loss is comparable between models.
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

// Attention. `add_input` and `add_output` make linear layers from (name, in_features, out_features). `attention_width`
// is heads * head_size, and `kv_width` is smaller under grouped-query attention. `mix` is the output projection. Muon
// orthogonalises a fused layer as `row_blocks` equal matrices: 3 for q, k and v, or more under grouped-query attention.

SelfAttention::SelfAttention(const Site& site)
    : Attention(site),
      qkv(add_input("qkv", config.width, config.attention_width() + 2 * config.kv_width(),
                    /*row_blocks=*/config.heads / config.key_heads() + 2)),
      heads(add_heads()),
      mix(add_output("mix", config.attention_width(), config.width)) {}

Tensor SelfAttention::forward(const Tensor& x, const Pass& pass) const { return mix(heads(x, qkv(x), pass)); }

/// Everything between the QKV and output projections. `x` is for the kinds of attention that compute a gate from it.
Tensor Heads::operator()(const Tensor& x, const Tensor& projected, const Pass& pass) const {
  // q, k and v stay packed in one tensor, which is the layout that the kernel reads.
  checked("query, key and value projections", projected,
          {x.size(0), x.size(1), config.attention_width() + 2 * config.kv_width()});
  Tensor qkv = unflatten(projected, 2, {-1, config.head_size()});  // [batch, time, heads of q + k + v, head_size]
  qkv = with_qk_norm_and_value_embedding(qkv, pass);               // Both are off by default.
  // The options hold the causal mask, dropout, and a mask that keeps packed items from seeing each other.
  AttentionInput in{x, qkv, config.heads, options(pass), pass.for_next_attention(site.layer)};
  // When decoding one token, RoPE, the cache update and attention are a single kernel.
  if (pass.new_position_.defined() && is_only_variant_) return in.attend_with_cache(traits().rope);

  // RoPE rotates q and k. Scores then depend only on relative positions, so packed items need not restart them.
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
  // The fast path: the code below, with the activation fused into the matmuls. It does not support LoRA.
  if (config.lora == 0) return feed_forward(x, up.weight, down.weight, {activation, up.bias, down.bias});
  if (activation == Activation::gelu) return down(gelu(up(x)));
  if (activation == Activation::relu_squared) return down(relu_squared(up(x)));
  const Tensors halves = chunk(up(x), 2, -1);  // SwiGLU
  return down(silu(halves[0]) * halves[1]);
}

}  // namespace flashgrad::gpt
