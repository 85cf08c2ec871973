// Multi-head attention with its projections.
#pragma once

#include "../ops/attention.h"
#include "layers.h"

namespace flashgrad::nn {

struct AttentionLayerOptions {
  /// Fewer than `heads` gives grouped-query attention.
  std::optional<int64_t> kv_heads;
  bool bias = true;
  bool causal = false;
  double dropout = 0;  ///< on the attention weights, in training mode
};

class SelfAttention : public Module {
 public:
  SelfAttention(int64_t width, int64_t heads, const AttentionLayerOptions& options = {});
  /// The input and the output are [batch, time, width].
  Tensor operator()(const Tensor& x, const Variant& variant = {}) const;

  Linear& qkv;  ///< gives the query heads, then the key heads, then the value heads
  Linear& out;

 private:
  int64_t heads_;
  AttentionLayerOptions options_;
};

class CrossAttention : public Module {
 public:
  CrossAttention(int64_t width, int64_t heads, const AttentionLayerOptions& options = {});
  /// x [batch, queries, width] attends to memory [batch, keys, width].
  Tensor operator()(const Tensor& x, const Tensor& memory, const Variant& variant = {}) const;

  Linear& query;
  Linear& key_value;  ///< gives the key heads, then the value heads
  Linear& out;

 private:
  int64_t heads_;
  AttentionLayerOptions options_;
};

}  // namespace flashgrad::nn
