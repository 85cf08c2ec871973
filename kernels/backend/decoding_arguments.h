// The arguments of the decoding kernels, with the conventions of arguments.h. No view is empty.
#pragma once

#include "../portable/sampling.h"
#include "arguments.h"

namespace flashgrad::detail {

/// A matmul of at most this many rows is bound by reading its weight, and has GEMV-like kernels of its own.
inline constexpr int64_t few_rows = 8;

/// out [rows, n] = silu(gate) * value, for the two halves of x [rows, k] weight^T + bias. `weight` is [2 n, k], and
/// there are at most `few_rows`. All share a floating dtype, to which each step is rounded as separate ops would.
struct SwigluArgs {
  View out, x, weight, bias;
};

/// Writes one token's key and value at `position` in `attention.k` and `attention.v`, and attends to the keys up to
/// there. There is one query, no dropout, and no log-sum-exp.
struct CachedAttentionArgs {
  AttentionArgs attention;
  View k, v;      ///< [batch, kv_heads, 1, size], strided like the query
  View position;  ///< one int64
  /// Optional: RoPE's cosines and sines, with a row for each position. The query and the key are first rotated, as by
  /// RotaryArgs.
  View cos_sin;
  bool normalize = false;
  double eps = 0;
};

/// int64 `out` [rows] gets a class from each row of the floating `logits` [rows, classes], which are strided but for
/// their last dimension. The int64 `seeds` are [rows]. portable/sampling.h has the rule.
struct SampleArgs {
  View out, logits, seeds;
  sampling::Rule rule;
};

}  // namespace flashgrad::detail
