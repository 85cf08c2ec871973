// The arguments of each kernel of the back-end interface. Ops have already validated, broadcast and allocated. Views
// are contiguous unless they are called strided, and any of them may have no elements. "Wide" means `wide(dtype)`, the
// dtype that arithmetic runs in: float32 for 16-bit floats.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "../attention_kernel.h"
#include "../number.h"
#include "../portable/adamw.h"
#include "../portable/formulas.h"
#include "../portable/muon.h"
#include "../portable/random.h"
#include "view.h"

namespace flashgrad::detail {

/// out = formula(inputs), computed in `compute` (float32, float64 or int64). All views are strided, of one shape and of
/// any dtypes. Where an input is left out, its constant stands in. `out` may be one of the inputs.
struct MapArgs {
  Formula formula = Formula::copy;
  DType compute = float32;
  View out;
  std::array<View, 3> inputs;
  std::array<Number, 3> constants;
};

/// The longest row that a GPU can hold in the registers of one block.
inline constexpr int64_t longest_fused_row = 4096;

/// Reduces `in` [outer, n, inner] to `out` [outer, inner], of any dtype. max and min have n > 0, prefer NaN, and give
/// the first such position in the optional int64 `positions`.
struct ReduceArgs {
  Combine combine = Combine::sum;
  View out, positions, in;

  /// Whether a fused kernel can do this reduction too. Both kernels then combine in one order, which depends only on n.
  bool is_along_short_rows() const { return !positions && in.shape[2] == 1 && is_short_row(in.shape[1], in.dtype); }
  static bool is_short_row(int64_t n, DType dtype) { return n > 1 && n <= longest_fused_row && is_floating(dtype); }
};

/// Running sums along the middle of [outer, n, inner]. `out` is int64, or has the floating dtype of `in`.
struct ScanArgs {
  View out, in;
  bool reverse = false;
  /// Optional; all three then share a dtype. Element i multiplies the total as it passes between steps i - 1 and i, in
  /// either direction. With `in` left out, `out` gets the cumulative product of the factors, going forward.
  View factors;
};

/// int64 `positions` [rows, n] that order each row of `in`. The sort is stable, and NaN counts as the largest value.
struct SortArgs {
  View positions, in;
  bool descending = false;
  int64_t needed = INT64_MAX;  ///< the rest of each row may be left unwritten
};

/// How `scatter` combines an item with an element of the table. max and min prefer NaN.
enum class Merge : unsigned char { add, multiply, max, min, replace };

/// Pairs each element of `items` with the element of `table` at the same position, except that along `dim` the int64
/// `index` chooses. All are strided; `index` has the shape of `items`, which has the table's dtype. `gather` does
/// items = table[index]. `scatter` merges the items into table[index], which is wide unless they replace it. The last
/// item along `dim` is the one that replaces. Only additions may change their order, and not if `deterministic()`.
struct IndexArgs {
  const char* op = "";  ///< for the message about an index out of range
  View table, index, items;
  int dim = 0;
  Merge merge = Merge::add;
  /// Makes `gather` the gradient of a `scatter` that replaces: an element of a floating table goes only to the last
  /// item that indexes it, and leaves 0 in the table and in the other items.
  bool moves = false;
};

/// The same for whole rows: floating `table` [size, width], int64 `index` [n], floating `items` [n, width]. The two
/// dtypes are equal, or the table is float32 and the items have 16 bits. Adding is always in a fixed order.
struct RowsArgs {
  const char* op = "";
  View table, index, items;
};

/// out = alpha a b + beta out + bias, for a [batch, m, k] and b [batch, k, n] of one floating dtype. Each of a and b
/// has a stride of 1 in one matrix dimension and, in the other, a stride no less than the first's size; the batch
/// stride may be 0. `out` has their dtype or the wide one, and is not read when beta is 0. m, n, k and batch are > 0.
struct MatmulArgs {
  View out, a, b;
  double alpha = 1;
  double beta = 0;
  View bias;       ///< optional, [n], with out's dtype
  View activated;  ///< optional, like out: receives activation(out)
  View slope_at;   ///< or instead, and with no bias: out becomes activation(out, slope_at), for a backward formula
  Formula activation = Formula::copy;
  View addend;  ///< optional, shaped like out: beta multiplies it instead of out; excludes the three above
};

enum class Distribution : unsigned char { uniform, normal, integers, sequence };

/// Element i is random_uniform(key, i), random_normal(key, i), the int64 random_below(key, i, bound), or the int64 i.
struct GenerateArgs {
  Distribution distribution = Distribution::uniform;
  View out;
  Live<RandomKey> key;
  uint64_t bound = 1;
};

/// Of one floating dtype.
struct DropoutArgs {
  View out, in;
  Dropout dropout;
};

/// Layer or RMS normalisation of the rows of x [rows, width]; with a `branch`, of sum = x + dropout(branch), rounded to
/// x's dtype first. Dropout counts elements as it would on `branch` alone.
struct NormArgs {
  View out, x;
  View branch, sum;   ///< both or neither
  View weight, bias;  ///< optional, [width], wide
  View statistics;    ///< [rows, 2], wide: each row's mean (0 for RMS) and reciprocal standard deviation
  bool rms = false;
  double eps = 0;
  Dropout dropout;
};

/// Here `x` is what was normalised: the forward's `sum` if it had one. dx includes the optional `dsum`, and the
/// optional dbranch is dropout(dx). dweight and dbias are optional, wide, overwritten, and added in a fixed order.
struct NormBackwardArgs {
  View dx, dbranch, dweight, dbias;
  View dout, dsum, x, weight, statistics;
  bool rms = false;
  Dropout dropout;
};

/// Wide `losses` [rows] from logits [rows, width] and int64 targets [rows]. The optional `gradient`, like logits, gets
/// d losses[row] / d logits times the wide scalar `scale`. Columns from `classes` on are padding: no weight, zero
/// gradient. A row whose target is `ignore_index` has zero loss and gradient.
struct CrossEntropyArgs {
  View losses, gradient, logits, targets, scale;
  int64_t classes = 0;
  int64_t ignore_index = -100;
  double smoothing = 0;
};

/// Multiplies floating `values` by the wide scalar `factor`, without touching them if it is 1.
struct RescaleArgs {
  View values, factor;
};

/// RoPE on x [batch, time, heads, size], strided but for its last dimension. In the first `rotated_heads` heads,
/// elements i and i + size / 2 are rotated by an angle whose cosine and sine are cos_sin[time][0][i] and
/// cos_sin[time][1][i] (wide), after the head is scaled to a root mean square of 1 if `normalize`. Other heads are
/// copied. With `dout` (strided like x), `out` receives x's gradient instead.
struct RotaryArgs {
  View out, x, dout, cos_sin;
  int64_t rotated_heads = 0;
  bool normalize = false;
  double eps = 0;
};

/// The float64 scalar `out` gets the sum, in a fixed order, over tensors of any floating dtypes.
struct SumOfSquaresArgs {
  View out;
  std::vector<View> tensors;
};

/// One parameter: value, grad, mean and square share a dtype, float32 or float64.
struct AdamWSlot {
  View value, grad, mean, square;
  View low_precision;  ///< optional: receives the new value in 16 bits
};

/// Updates parameters of one dtype, of which all or none have a float16 copy. With the float64 scalar `sum_of_squares`,
/// gradients are first multiplied by `clip_factor`.
struct AdamWArgs {
  std::vector<AdamWSlot> slots;
  Live<AdamWStep> step;
  View sum_of_squares;
  double max_norm = 0;
  View skip;  ///< optional, on a GPU only: a boolean scalar; if it is true, nothing is written
};

/// One parameter of Muon's: value, grad and momentum share a dtype, float32 or float64.
struct MuonSlot {
  View value, grad, momentum;
  View low_precision;  ///< optional: receives the new value in 16 bits
  View matrices;  ///< the same elements as [blocks, rows, columns] of any floating dtype; on a GPU, maybe transposed
  double scale = 1;
};

/// The passes around Muon's matmuls, for parameters of one dtype. The first moves each momentum towards its gradient
/// by 1 - `momentum`, and makes matrices = lerp(grad, momentum, `look_ahead`). With `applies`, it is the second:
/// value = shrink value - lr scale matrices.
struct MuonArgs {
  std::vector<MuonSlot> slots;
  double momentum = 0;
  double look_ahead = 1;
  bool applies = false;
  Live<MuonStep> step;
  View skip;  ///< as for AdamW
};

struct BoundVariant;

inline constexpr int64_t max_head_size = 256;

/// q [batch, heads, queries, size], k [batch, kv_heads, keys, size], v [batch, kv_heads, keys, value_size] and out
/// [batch, heads, queries, value_size] share a floating dtype. They are strided, with a last stride of 1, and none has
/// a size of 0. Head h reads key head h / (heads / kv_heads).
///
/// Row i stands at position i + keys - queries, which is what `causal` and a variant see; dropout is keyed by the row.
/// A row with no key to attend to gets a zero output and a log-sum-exp of minus infinity.
struct AttentionArgs {
  View out, q, k, v;
  View lse;  ///< [batch, heads, queries], wide, contiguous: the natural log of each row's sum of exp(score)
  /// Shaped like lse, and given if the variant changes the scores. Forward writes 1 over each row's sum of exp(score -
  /// lse), which rounding moves away from 1 when the scores are huge.
  View correction;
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

/// q and k [batch, heads, time, size] and v and out [batch, heads, time, value_size] share a floating dtype, and are
/// strided with a last stride of 1. None has a size of 0. The others are wide and optional, but for `last_state`;
/// portable/linear_attention.h gives their shapes.
struct LinearAttentionArgs {
  View out, q, k, v;
  View log_decay, beta, first_state, last_state;
  View kept;  ///< optional bytes that forward fills for backward, in a layout of the kernel's own
  double scale = 1;
};

/// dout is strided. The gradients are contiguous and overwritten, and there is one for each input that was given.
struct LinearAttentionBackwardArgs {
  LinearAttentionArgs forward;
  View dout, dlast_state;
  View dq, dk, dv, dlog_decay, dbeta, dfirst_state;
};

/// A user's own CUDA kernel. `source` exports it as `user_kernel`.
struct SourceKernelArgs {
  const char* name = "";
  const std::string* source = nullptr;
  int64_t blocks = 0;
  int threads = 0;
  std::vector<uint64_t> words;  ///< the bytes of its argument struct
  double bytes = 0;             ///< of its tensors, for the profiler
};

}  // namespace flashgrad::detail
