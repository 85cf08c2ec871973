// Linear attention: no softmax, and a fixed-size recurrent state in place of a KV cache. docs/derivations.md is
// the guide.
#pragma once

#include "operand.h"

namespace flashgrad {

struct LinearAttentionOptions {
  Tensor log_decay;  ///< [batch, heads, time], at most 0; minus infinity resets the state before the token
  Tensor beta;       ///< [batch, heads, time]; if given, the state is updated by the delta rule
  Tensor state;      ///< [batch, heads, size, value_size], the initial state; by default zeros
  /// Multiplies the queries. The default is 1 / sqrt(size).
  std::optional<double> scale;
};

struct LinearAttentionResult {
  Tensor output;  ///< [batch, heads, time, value_size]
  Tensor state;   ///< after the last token; float32 for 16-bit inputs
};

/// For q and k [batch, heads, time, size] and v [batch, heads, time, value_size], with both sizes at most 256, each
/// token does this to its head's state S:
///
///     S = exp(log_decay) S
///     S = S + outer(k, v)                 or, with beta,   S = S + outer(k, beta (v - k S))
///     output = scale q S
///
/// Both results are differentiable in every tensor. There are no higher-order gradients.
LinearAttentionResult linear_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                       const LinearAttentionOptions& options = {});

}  // namespace flashgrad
