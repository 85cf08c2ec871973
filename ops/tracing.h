// Runs the lambdas of an attention variant, and prepares the resulting expressions for the kernels.
#pragma once

#include "../kernels/expr/variant.h"
#include "attention.h"

namespace flashgrad::detail {

/// The factor on the dot product of a query and a key of this size.
double score_scale(const char* op, const AttentionOptions& options, int64_t size);
inline bool has_variant(const AttentionOptions& options) {
  return options.score || options.mask || options.variant.score || options.variant.mask;
}

/// The variant of an attention's options, applied to placeholders. `sizes` is always [batch, heads, queries, keys].
struct TracedVariant {
  TracedVariant(const AttentionOptions& options, const Shape& sizes);

  bool changes_anything() const { return score || mask; }
  /// The score, or minus infinity where the mask or the causal rule forbids the position.
  Expr masked_score() const;

  std::vector<Expr> inputs;  ///< as VariantInput lists them
  std::optional<Expr> score, mask;
  bool causal;
  bool read_number_of_keys = false;
};

/// The first four inputs as int64 tensors that broadcast to `sizes`.
Tensors position_tensors(const Shape& sizes, Device device);

struct VariantAndTensors {
  BoundVariant variant;
  Tensors captured;
};

/// Lowers and differentiates the variant, and checks its indices.
VariantAndTensors bind_variant(const TracedVariant& traced, const Shape& sizes, DType compute_dtype, Device device);
/// The same for one query that may stand at any of the keys. Empty if the variant depends on their number, or has an
/// index that intervals cannot prove in range.
std::optional<VariantAndTensors> bind_variant_for_any_position(const AttentionOptions& options, const Shape& sizes,
                                                               DType compute_dtype, Device device);

}  // namespace flashgrad::detail
