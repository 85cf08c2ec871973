// What the attention kernels take.
#pragma once

#include "attention_kernel.h"
#include "portable/random.h"
#include "view.h"

namespace flashgrad::detail {

struct BoundVariant;

/// q [batch, heads, queries, size], k [batch, kv_heads, keys, size], v [batch, kv_heads, keys, value_size] and out
/// [batch, heads, queries, value_size] share a floating dtype. They are strided, with a last stride of 1, and none has
/// a size of 0. Head h reads key head h / (heads / kv_heads).
///
/// Row i stands at position i + keys - queries, which is what `causal` and a variant see; dropout is keyed by the row.
/// A row with no key to attend to gets a zero output and a log-sum-exp of minus infinity.
struct AttentionArgs {
  View out, q, k, v;
  View lse;  ///< [batch, heads, queries], wide, contiguous: the natural log of each row's sum of exp(score)
  double scale = 1;
  bool causal = false;
  Dropout dropout;
  const BoundVariant* variant = nullptr;
  AttentionKernel kernel = AttentionKernel::automatic;
};

/// dout, dq, dk and dv are strided like the tensors they belong to; the last three are overwritten.
struct AttentionBackwardArgs {
  AttentionArgs forward;
  View dq, dk, dv, dout;
  View dlse;  ///< optional, like lse
};

}  // namespace flashgrad::detail
