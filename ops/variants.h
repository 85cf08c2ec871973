// Ready-made attention variants, to combine with & and |. Each is a few lines on the public API: see variants.cpp. They
// keep the tensors that they are given, and those that require a gradient receive one.
#pragma once

#include "attention.h"

namespace flashgrad::variants {

/// A query sees itself and what came before. On its own, `.causal = true` does the same with nothing to compile.
Variant causal();
/// A query sees itself and the `size` - 1 keys before it.
Variant sliding_window(int64_t size);
/// Causal, except that every query sees the first `length` keys, or the first `lengths` [batch].
Variant prefix_lm(int64_t length);
Variant prefix_lm(const Tensor& lengths);
/// A query sees the keys that have its id, for `ids` [keys] or [batch, keys]. It is not causal on its own.
Variant documents(const Tensor& ids);
/// A query sees the first `kept` [batch] keys, or those where `kept` [batch, keys] is true. An additive mask of 0 and
/// minus infinity is refused: pass `mask == 0`.
Variant key_padding(const Tensor& kept);

/// Subtracts slope * |query - key|, with the slope 2^(-8 (head + 1) / heads), or from `slopes` [heads].
Variant alibi(int64_t heads);
Variant alibi(const Tensor& slopes);
/// cap * tanh(score / cap)
Variant soft_cap(double cap);
/// Adds table[head][reach + key - query], for `table` [heads, 2 reach + 1]. Greater distances use the table's ends.
Variant relative_bias(const Tensor& table);
/// Adds `bias`, which broadcasts to [batch, heads, queries, keys]. A boolean one is a mask: true keeps a key.
Variant dense_bias(const Tensor& bias);

}  // namespace flashgrad::variants
