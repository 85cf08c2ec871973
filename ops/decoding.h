// Ops for decoding. They take the position and the seeds as tensors, so that a CapturedStep can replay a token.
#pragma once

#include "attention.h"
#include "normalization.h"

namespace flashgrad {

/// Attention for one new token with a KV cache, as `attention` on its packed qkv [batch, 1, heads + 2 kv_heads, size].
/// Its key and value are written to `cache` [2, batch, kv_heads, capacity, size] at `position`, which holds one
/// integer, and it attends to the keys up to there. With `rotary`, RoPE is first applied to its query and key. It has
/// no gradient.
///
/// On a GPU it is one kernel. It reads the position on the host instead if there is dropout, a chosen kernel, or a
/// variant that uses the number of keys or has an index that may be out of range.
Tensor cached_attention(const Tensor& qkv, int64_t heads, const Tensor& cache, const Tensor& position,
                        const AttentionOptions& options = {}, const std::optional<RotaryOptions>& rotary = {});

/// Runs `step`, which is one token's forward pass on the CPU. Between its kernels, the idle threads prefetch the next
/// weight, in the order seen in this thread's previous step. A convolution inside it gets only one thread.
void with_weight_prefetch(const std::function<void()>& step);

struct SamplingOptions {
  double temperature = 1;  ///< divides the logits; 0 is greedy, and takes the first of a tie
  int64_t top_k = 0;       ///< draws among the k likeliest classes; 0 among all
  double top_p = 1;        ///< then among the fewest whose probabilities add up to this
};

/// Draws a class from the softmax of each row of logits [rows, classes], and returns them as int64 [rows]. A row's draw
/// depends only on its entry in the integers `seeds` [rows]: it is the first `rand` of a generator with that seed. The
/// class is -1 if the row has a NaN or plus infinity, or only minus infinity. A class that is under 2^-31 times as
/// likely as the likeliest is never drawn.
Tensor sample_logits(const Tensor& logits, const Tensor& seeds, const SamplingOptions& options = {});

}  // namespace flashgrad
