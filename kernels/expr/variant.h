// An attention variant, as the kernels receive it. Its lambdas have run once, on symbolic scalars, and left an
// expression. That is differentiated, bounded over a tile by interval arithmetic, interpreted a tile at a time on the
// CPU, and printed into kernel source for a GPU.
#pragma once

#include "../runtime/cached_buffer.h"
#include "printer.h"

namespace flashgrad::detail {

/// Backward does gradients[slot][offset] += (the gradient of the changed score) * slope at each unmasked position.
struct ReadGradient {
  Value slope = no_value;
  Value offset = no_value;
  int slot = 0;
};

/// The program's inputs are those of VariantInput. Every value is safe to compute at any position, masked or out of
/// range, though it may be NaN there. The op has checked the indices, so kernels raise no errors.
struct BoundVariant {
  Program program;
  Value score = no_value;  ///< floating; left out if the score is unchanged
  Value slope = no_value;  ///< d score / d the scaled dot product; there whenever `score` is
  Value mask = no_value;   ///< 1 to keep or 0; left out if there is none. It never depends on the score.
  std::vector<ReadGradient> read_gradients;
  /// In backward, one for each captured tensor: zeroed, contiguous and of the program's floating dtype, or empty.
  std::vector<View> gradients;
  /// For each instruction, whether it is an integer that fits 32 bits at every position in range.
  std::vector<bool> narrow;
  /// Which tiles the mask empties, as a GPU finds them. Backward shares it, and so may other calls with the same mask.
  std::shared_ptr<CachedBuffer> mask_map = std::make_shared<CachedBuffer>();
};

/// The struct that attention kernels take as their `Variant`, for a namespace within flashgrad::detail and after
/// portable/interval.h. It depends on the expression's form and the dtypes, and not on lengths or captured values. Its
/// functions have no side effects, so the compiler shares their work and moves it out of loops.
std::string variant_source(const BoundVariant& variant, const std::string& name,
                           const FormulaOverrides& overrides = {});
ProgramArguments variant_arguments(const BoundVariant& variant);

}  // namespace flashgrad::detail
