// An output layer and its cross-entropy, with no pass over the logits.
//
// A softmax usually subtracts its row's largest logit, which is known only once the row is whole. But bfloat16 has the
// range of float32, so the target's logit serves as well, and one dot product gives that beforehand. The matmul then
// stores exp(logit - target's logit) and sums it. Dividing by the sum is left to the caller, who can scale the rows of
// far smaller matrices instead. If any row's sum is too large for that, all rows are done again in the usual way.
#include "../cross_entropy.h"
#include "../grid.h"
#include "../index_error.h"
#include "start_matmul.h"

namespace flashgrad::detail::cuda {
namespace {

/// The sum is exp(loss), so this is a loss of 44. It leaves the scaled rows 62 of their 126 halvings.
constexpr float largest_total = 0x1p64F;

/// A warp takes a row.
struct TargetLogits : KernelOf<block_threads> {
  float* shifts;  ///< in base 2; infinite for an ignored row, which makes all its exponentials 0
  int* overflowed;
  const BFloat16 *x, *weight;
  const int64_t* targets;
  int64_t rows, depth, classes, ignore_index;
  IndexGuard guard;
  Team<block_threads> team;

  FG_DEVICE void operator()() const {
    const int64_t row = team.in_grid();
    if (row >= rows) return;
    const bool counts = targets[row] != ignore_index;
    const BFloat16* chosen = weight + (counts ? guard(targets[row], classes) : 0) * depth;
    float dot = 0;
    for (int column = team.member() * pack_size; column < depth; column += team.size * pack_size) {
      const auto a = load<pack_size>(x + row * depth + column);
      const auto b = load<pack_size>(chosen + column);
      FG_UNROLL
      for (int i = 0; i < pack_size; ++i) dot += a[i] * b[i];
    }
    dot = team.sum(dot);
    if (team.member() != 0) return;
    shifts[row] = counts ? dot * log2_e : math::infinity<float>();
    if (row == 0) *overflowed = 0;
  }
};

/// The epilogue that exponentiates. It holds the exponents in float16, which has three more digits than bfloat16.
struct WithExponential {
  static constexpr int slices = 3;
  struct Held : RoundedTile<Float16> {
    float shift[2], total[2];
  };

  TensorMap out;
  const float* shifts;
  float* totals;  ///< [tiles across, rows]
  int rows, classes;

  FG_DEVICE static int row_of(const MatmulWarp& warp, Origin tile, int r) {
    return tile.row + warp.first_row() + strip_row(2 * r);
  }

  FG_DEVICE void prepare(Held& held, const MatmulWarp& warp, Origin tile) const {
    FG_UNROLL
    for (int r = 0; r < 2; ++r) held.shift[r] = row_of(warp, tile, r) < rows ? shifts[row_of(warp, tile, r)] : 0;
  }

  FG_DEVICE void hold(Held& held, const MatmulWarp& /*warp*/, Origin tile, TileSums& sums) const {
    if (tile.column + matmul_columns > classes) {
      FG_UNROLL
      for (int e = 0; e < matmul_columns / 2; ++e) {
        sums[e] = tile.column + strip_column(e) < classes ? sums[e] : -math::infinity<float>();
      }
    }
    FG_UNROLL
    for (int e = 0; e < matmul_columns / 2; ++e) sums[e] = sums[e] * log2_e - held.shift[half_of(e)];
    held.round(sums);
    held.total[0] = held.total[1] = 0;
  }

  template <class Pause>
  FG_DEVICE void send(Held& held, const MatmulWarp& warp, Origin tile, int panel, Pause multiply_on) const {
    RoundedPanel values;
    FG_UNROLL
    for (int half = 0; half < 2; ++half) {
      set_half(values, half, [&](int e) {
        const float exponential = fast_exp2(held.panels[panel][e]);
        held.total[half_of(e)] += exponential;
        return exponential;
      });
      multiply_on();
    }
    warp.send<1>(values, panel % 2, out, panel_of(tile, panel));
    if (panel + 1 < matmul_panels) return;
    FG_UNROLL
    for (int r = 0; r < 2; ++r) {
      float total = held.total[r];
      total += shuffle_xor(total, 1);
      total += shuffle_xor(total, 2);
      const int row = row_of(warp, tile, r);
      if (row < rows && lane_index() % 4 == 0) totals[int64_t{tile.column / matmul_columns} * rows + row] = total;
    }
  }
};

/// The epilogue that only stores.
struct AsLogits {
  static constexpr int slices = 1;
  using Held = RoundedTile<BFloat16>;

  TensorMap out;

  FG_DEVICE static void prepare(Held& /*held*/, const MatmulWarp& /*warp*/, Origin /*tile*/) {}
  FG_DEVICE static void hold(Held& held, const MatmulWarp& /*warp*/, Origin /*tile*/, TileSums& sums) {
    held.round(sums);
  }
  template <class Pause>
  FG_DEVICE void send(Held& held, const MatmulWarp& warp, Origin tile, int panel, Pause /*multiply_on*/) const {
    warp.send<1>(held.panels[panel], panel % 2, out, panel_of(tile, panel));
  }
};

/// The target's own exponential is 1, so the loss is log(total), and softmax - 1 at the target is (1 - total) / total.
struct FinishRow {
  float *losses, *factors;
  BFloat16* gradient;
  int* overflowed;
  const float *totals, *scale;
  const int64_t* targets;
  int64_t width, classes, ignore_index;

  FG_DEVICE void operator()(int64_t row) const {
    const float total = totals[row];
    const int64_t target = targets[row];
    const bool counts = target != ignore_index;
    // A NaN fails both comparisons. A target whose exponential is far from 1 has a logit too large to subtract exactly.
    const int64_t at = row * width + (target >= 0 && target < classes ? target : 0);
    const bool is_sound = counts ? total < largest_total && convert<float>(gradient[at]) == 1 : total == 0;
    if (!is_sound) *overflowed = 1;
    const float at_least_one = total > 1 ? total : 1;
    losses[row] = math::log(at_least_one);
    factors[row] = counts ? *scale / at_least_one : 0;
    gradient[at] = convert<BFloat16>(1 - at_least_one);
  }
};

struct ResetFactor {
  float* factors;
  const int* overflowed;

  FG_DEVICE void operator()(int64_t row) const {
    if (*overflowed != 0) factors[row] = 1;
  }
};

View as_batch(const View& matrix) { return reshaped(matrix, {1, matrix.shape[0], matrix.shape[1]}); }

}  // namespace

bool CudaBackend::linear_cross_entropy(const LinearCrossEntropyArgs& args) {
  const CrossEntropyArgs& loss = args.loss;
  const View x = as_batch(args.x);
  const View weight = as_batch(args.weight);
  const View out = as_batch(loss.logits);
  if (loss.smoothing != 0 || !suits_hopper_matmul(out, {x, weight})) return false;

  const int64_t rows = out.shape[1];
  const Scratch shifts(Device::cuda, {rows}, float32);
  const Scratch tile_totals(Device::cuda, {1, ceil_div<int64_t>(out.shape[2], matmul_columns), rows}, float32);
  const Scratch totals(Device::cuda, {1, rows}, float32);
  const Buffer flag(Device::cuda, sizeof(int));
  int* const overflowed = flag.data<int>();
  const Team<block_threads> warp{warp_size};
  const TensorMap out_map = matrix_map(out, warp_rows);

  launch("target_logits", warp.blocks_for(rows),
         TargetLogits{{},
                      shifts.view.as<float>(),
                      overflowed,
                      x.as<BFloat16>(),
                      weight.as<BFloat16>(),
                      loss.targets.as<int64_t>(),
                      rows,
                      x.shape[2],
                      loss.classes,
                      loss.ignore_index,
                      index_guard("cross_entropy"),
                      warp});
  start_matmul<false>("matmul_with_exponential", x, weight,
                      WithExponential{out_map, shifts.view.as<float>(), tile_totals.view.as<float>(),
                                      static_cast<int>(rows), static_cast<int>(loss.classes)});
  reduce({.out = totals.view, .in = tile_totals.view});
  for_each("finish_cross_entropy", rows,
           FinishRow{loss.losses.as<float>(), args.factors.as<float>(), out.as<BFloat16>(), overflowed,
                     totals.view.as<float>(), loss.scale.as<float>(), loss.targets.as<int64_t>(), out.shape[2],
                     loss.classes, loss.ignore_index});

  start_matmul<false>("matmul_after_overflow", x, weight, AsLogits{out_map}, overflowed);
  cross_entropy_if(overflowed, loss);
  for_each("reset_factors", rows, ResetFactor{args.factors.as<float>(), overflowed});
  return true;
}

}  // namespace flashgrad::detail::cuda
