// An output layer and its cross-entropy, with no separate pass over the logits. It does not support label smoothing.
//
// A softmax usually subtracts its row's largest logit, which is known only once the row is whole. But bfloat16 has the
// range of float32, so the target's logit serves as well, and one dot product gives that beforehand. The matmul then
// stores exp(logit - target's logit) and sums it over the other classes. Dividing by the sum is left to the caller, who
// can scale the rows of far smaller matrices instead. If any row's sum is too large for that, which takes a loss above
// 44, all rows are multiplied again and take the usual softmax.
#include "../cross_entropy.h"
#include "../grid.h"
#include "../index_error.h"
#include "start_matmul.h"

namespace flashgrad::detail::cuda {
namespace {

/// The sum is exp(loss) - 1, so this is a loss of 44. It leaves 2^62 of the range for what the caller multiplies by.
constexpr float largest_total = 0x1p64F;

struct alignas(8) Target {
  float logit;  ///< in base 2; infinite for an ignored row, which makes all its exponentials 0
  int column;   ///< negative for such a row
};

/// A warp takes a row.
struct TargetLogits : KernelOf<block_threads> {
  Target* found;
  int* overflowed;
  const BFloat16 *x, *weight;
  const int64_t* targets;
  int64_t rows, depth, classes, ignore_index;
  IndexGuard guard;
  ThreadGroup<block_threads> group;

  FG_DEVICE void operator()() const {
    const int64_t row = group.in_grid();
    if (row >= rows) return;
    const bool counts = targets[row] != ignore_index;
    const int64_t target = counts ? guard(targets[row], classes) : 0;
    const BFloat16* chosen = weight + target * depth;
    float dot = 0;
    for (int column = group.thread_rank() * pack_size; column < depth; column += group.size * pack_size) {
      const auto a = load<pack_size>(x + row * depth + column);
      const auto b = load<pack_size>(chosen + column);
      FG_UNROLL
      for (int i = 0; i < pack_size; ++i) dot += a[i] * b[i];
    }
    dot = group.sum(dot);
    if (group.thread_rank() != 0) return;
    found[row] = counts ? Target{dot * log2_e, static_cast<int>(target)} : Target{math::infinity<float>(), -1};
    if (row == 0) *overflowed = 0;
  }
};

/// The epilogue that exponentiates. It holds the exponents in float16, which has three more digits than bfloat16.
struct WithExponential {
  static constexpr int slices = 3;
  struct Held : RoundedTile<Float16> {
    Target target[2];
    float total[2];
  };

  TensorMap out;
  const Target* targets;
  float* totals;  ///< [tiles across, rows]
  int rows, classes;

  FG_DEVICE static int row_of(const MatmulWarp& warp, Origin tile, int r) {
    return tile.row + warp.first_row() + strip_row(2 * r);
  }

  FG_DEVICE void prepare(Held& held, const MatmulWarp& warp, Origin tile) const {
    FG_UNROLL
    for (int r = 0; r < 2; ++r)
      held.target[r] = row_of(warp, tile, r) < rows ? targets[row_of(warp, tile, r)] : Target{0, -1};
  }

  FG_DEVICE void hold(Held& held, const MatmulWarp& /*warp*/, Origin tile, TileSums& sums) const {
    // The target is left out of the sum, where its 1 would round away the small terms of a confident prediction.
    const int first = tile.column + strip_column(0);
    const int target[2] = {held.target[0].column - first, held.target[1].column - first};
    const auto is_here = [](int column) { return column >= 0 && column < matmul_columns; };
    if (is_here(target[0]) || is_here(target[1]) || tile.column + matmul_columns > classes) {
      FG_UNROLL
      for (int e = 0; e < matmul_columns / 2; ++e) {
        const bool counts = column_offset(e) < classes - first && column_offset(e) != target[half_of(e)];
        sums[e] = counts ? sums[e] : -math::infinity<float>();
      }
    }
    FG_UNROLL
    for (int e = 0; e < matmul_columns / 2; ++e) sums[e] = sums[e] * log2_e - held.target[half_of(e)].logit;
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

/// The target's own exponential is 1. So the loss is log(1 + total), and softmax - 1 there is -total / (1 + total).
struct FinishRow {
  float *losses, *factors;
  BFloat16* gradient;
  int* overflowed;
  const float *totals, *scale;
  const Target* targets;
  int64_t width;

  FG_DEVICE void operator()(int64_t row) const {
    const float total = totals[row];
    const auto [logit, column] = targets[row];
    const bool counts = column >= 0;
    const bool is_sound = total < largest_total && (!counts || logit < math::infinity<float>());  // and not NaN
    if (!is_sound) *overflowed = 1;
    losses[row] = math::log1p(total);
    factors[row] = counts ? *scale / (1 + total) : 0;
    if (counts) gradient[row * width + column] = convert<BFloat16>(-total);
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
  const Buffer targets(Device::cuda, rows * sizeof(Target));
  const Scratch tile_totals(Device::cuda, {1, ceil_div<int64_t>(out.shape[2], matmul_columns), rows}, float32);
  const Scratch totals(Device::cuda, {1, rows}, float32);
  const Buffer flag(Device::cuda, sizeof(int));
  int* const overflowed = flag.data<int>();
  const ThreadGroup<block_threads> warp{warp_size};
  const TensorMap out_map = matrix_map(out, warp_rows);

  launch("target_logits", warp.blocks_for(rows),
         TargetLogits{{},
                      targets.data<Target>(),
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
                      WithExponential{out_map, targets.data<Target>(), tile_totals.view.as<float>(),
                                      static_cast<int>(rows), static_cast<int>(loss.classes)});
  reduce({.out = totals.view, .in = tile_totals.view});
  for_each("finish_cross_entropy", rows,
           FinishRow{loss.losses.as<float>(), args.factors.as<float>(), out.as<BFloat16>(), overflowed,
                     totals.view.as<float>(), loss.scale.as<float>(), targets.data<Target>(), out.shape[2]});

  start_matmul<false>("matmul_after_overflow", x, weight, AsLogits{out_map}, overflowed);
  cross_entropy_if(overflowed, loss);
  for_each("reset_factors", rows, ResetFactor{args.factors.as<float>(), overflowed});
  return true;
}

}  // namespace flashgrad::detail::cuda
