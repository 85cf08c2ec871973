// Runs the lambdas of an attention variant, and prepares what they leave for the kernels.
#pragma once

#include "../kernels/expr/variant.h"
#include "attention.h"

namespace flashgrad::detail {

/// The variant of an attention's options, applied to placeholders. `sizes` is always [batch, heads, queries, keys].
struct TracedVariant {
  TracedVariant(const AttentionOptions& options, const Shape& sizes);

  bool changes_anything() const { return score || mask; }
  /// The score, or minus infinity where the mask or the causal rule forbids the position.
  Expr masked_score() const;

  std::vector<Expr> inputs;  ///< as VariantInput lists them
  std::optional<Expr> score, mask;
  bool causal;
};

/// The first four inputs as int64 tensors that broadcast to `sizes`.
Tensors position_tensors(const Shape& sizes, Device device);

struct VariantAndTensors {
  BoundVariant variant;
  Tensors captured;
};

/// Lowers and differentiates the variant, and checks its indices.
VariantAndTensors bind_variant(const TracedVariant& traced, const Shape& sizes, DType real, Device device);

}  // namespace flashgrad::detail
