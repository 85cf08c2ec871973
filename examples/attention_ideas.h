// Four published changes to causal attention, on the public API alone and in memory linear in length. q, k and v are
// [batch, heads, time, size], and every tensor argument receives its gradient.
#pragma once

#include <flashgrad/flashgrad.h>

namespace ideas {

namespace fg = flashgrad;

/// Forgetting attention (Lin et al., 2025). Each step has a forget gate, sigmoid(gates [batch, heads, time]), and a
/// key's weight is multiplied by all the gates between it and the query. In log space that is a difference of two
/// cumsums.
inline fg::Tensor forgetting_attention(const fg::Tensor& q, const fg::Tensor& k, const fg::Tensor& v,
                                       const fg::Tensor& gates, fg::AttentionKernel kernel = {}) {
  const fg::Tensor log_decay = fg::cumsum(fg::logsigmoid(gates), -1);
  const auto score = [&](const fg::Expr& s, const fg::Position& p) {
    return s + (fg::at(log_decay, p.batch, p.head, p.query) - fg::at(log_decay, p.batch, p.head, p.key));
  };
  return fg::attention(q, k, v, {.score = score, .causal = true, .kernel = kernel});
}

/// Attention sinks (Xiao et al., 2023), in the learned form: each head's softmax has one extra logit, `sinks` [heads],
/// with no value. The keys keep the share exp(lse) / (exp(lse) + exp(sink)).
inline fg::Tensor sink_attention(const fg::Tensor& q, const fg::Tensor& k, const fg::Tensor& v, const fg::Tensor& sinks,
                                 fg::AttentionKernel kernel = {}) {
  const auto [output, lse] = fg::attention_with_lse(q, k, v, {.causal = true, .kernel = kernel});
  return output * fg::sigmoid(lse - sinks.unsqueeze(1)).unsqueeze(-1);
}

/// Sigmoid attention (Ramapuram et al., 2024): the weights are sigmoid(score + bias [heads]), with no normalisation. A
/// softmax of their logs divides them by their sum, exp(lse), so multiplying by that undoes it.
inline fg::Tensor sigmoid_attention(const fg::Tensor& q, const fg::Tensor& k, const fg::Tensor& v,
                                    const fg::Tensor& bias, fg::AttentionKernel kernel = {}) {
  const auto score = [&](const fg::Expr& s, const fg::Position& p) { return fg::logsigmoid(s + fg::at(bias, p.head)); };
  const auto [output, lse] = fg::attention_with_lse(q, k, v, {.score = score, .causal = true, .kernel = kernel});
  return output * fg::exp(lse).unsqueeze(-1);
}

/// Differential attention (Ye et al., 2024): the two halves of q and k give two maps, and the second, times `lambda`
/// [heads], is subtracted from the first. The values are twice as wide as the halves.
inline fg::Tensor differential_attention(const fg::Tensor& q, const fg::Tensor& k, const fg::Tensor& v,
                                         const fg::Tensor& lambda, fg::AttentionKernel kernel = {}) {
  const fg::Tensors queries = fg::chunk(q, 2, -1);
  const fg::Tensors keys = fg::chunk(k, 2, -1);
  const auto half = [&](int i) { return fg::attention(queries[i], keys[i], v, {.causal = true, .kernel = kernel}); };
  return half(0) - lambda.reshape({-1, 1, 1}) * half(1);
}

}  // namespace ideas
