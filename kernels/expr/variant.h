// An attention variant whose lambdas have run, as the kernels receive it.
#pragma once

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
  Value score = no_value;  ///< real; left out if the score is unchanged
  Value slope = no_value;  ///< d score / d the scaled product; there whenever `score` is
  Value mask = no_value;   ///< 1 to keep or 0; left out if there is none. It never depends on the score.
  std::vector<ReadGradient> read_gradients;
  /// In backward, one for each captured tensor: zeroed, contiguous and of the program's real dtype, or empty.
  std::vector<View> gradients;
  /// For each instruction, whether it is an integer that fits 32 bits at every position in range.
  std::vector<bool> narrow;
};

/// Source, for a namespace within flashgrad::detail and after portable/interval.h, of the struct below. It depends on
/// the expression's form and the dtypes, and not on lengths or captured values. `P` stands for
/// `int batch, int head, int query, int key`, and `A` for `const ProgramArguments&`. The functions have no side
/// effects, so the compiler shares their work and moves it out of loops.
///
///     struct <name> {
///       using Real = float;  // or double
///       static constexpr bool has_score, has_mask;
///       static constexpr bool mask_reads;          // whether the mask reads a captured tensor
///       static constexpr unsigned mask_depends;    // on_batch | on_head | on_query | on_key
///       static constexpr int read_gradients;
///
///       static bool mask(A, P);
///       static Coverage coverage(A, int batch, int head, int first_query, int last_query, int first_key, int
///       last_key); static Real score(A, Real product, P); static Real slope(A, Real product, P);
///       // For each G below read_gradients:
///       template <int G> static constexpr unsigned read_depends();  // what its address varies with, on_score included
///       template <int G> static Real read_slope(A, Real product, P);
///       template <int G> static Real* read_address(A, Real product, P);
///     };
std::string variant_source(const BoundVariant& variant, const std::string& name,
                           const FormulaOverrides& overrides = {});
ProgramArguments variant_arguments(const BoundVariant& variant);

}  // namespace flashgrad::detail
