// A matmul with an activation, or with an activation's slope, in one kernel: `linear` with an activation, and both
// passes of `feed_forward`. The inner size is at most 1,536. GELU takes the hardware's tanh, which may be off by 2^-12
// of the input.
#include "activated_matmul.h"

#include "../fast_math.h"
#include "start_matmul.h"

namespace flashgrad::detail::cuda {
namespace {

/// Stores the matmul with its bias, and the activation of that. The activation is applied to the rounded value, which
/// is what backward will read.
template <class Apply>
struct WithActivation {
  static constexpr int slices = 3;
  using Held = RoundedTile<BFloat16>;

  TensorMap out, activated;
  const BFloat16* bias;
  int columns;

  FG_DEVICE static void prepare(Held& /*held*/, const MatmulWarp& /*warp*/, Origin /*tile*/) {}

  FG_DEVICE void hold(Held& held, const MatmulWarp& /*warp*/, Origin tile, TileSums& sums) const {
    if (bias != nullptr) {
      FG_UNROLL
      for (int e = 0; e < matmul_columns / 2; ++e) {
        const int column = tile.column + strip_column(e);
        sums[e] += column < columns ? convert<float>(bias[column]) : 0;
      }
    }
    held.round(sums);
  }

  template <class Pause>
  FG_DEVICE void send(Held& held, const MatmulWarp& warp, Origin tile, int panel, Pause multiply_on) const {
    RoundedPanel& values = held.panels[panel];
    const auto activate = [&](int e) { return evaluate<Apply, TanhSigmoid>(values[e]); };
    warp.send<1>(values, 0, out, panel_of(tile, panel));
    multiply_on();
    set_half(values, 0, activate);
    multiply_on();
    set_half(values, 1, activate);
    warp.send<1>(values, 1, activated, panel_of(tile, panel));
  }
};

/// Stores the matmul times the activation's slope at `inputs`. Those arrive in buffer 0, a panel ahead.
template <class Apply>
struct WithSlope {
  static constexpr int slices = 3;
  struct Held : RoundedTile<BFloat16> {
    bool has_begun, has_next;
    Origin next;  ///< the tile that is being multiplied
  };

  TensorMap out, inputs;

  FG_DEVICE void start_load(const MatmulWarp& warp, Origin from) const {
    if (lane_index() != 0) return;
    barrier_expect(warp.loaded, warp_rows * box_side * sizeof(BFloat16));
    warp.buffers[0].start_load_box(warp.first_row(), inputs, from, warp.loaded);
  }

  FG_DEVICE void prepare(Held& held, const MatmulWarp& warp, Origin tile) const {
    if (!held.has_begun) start_load(warp, tile);
    held.has_begun = held.has_next = true;
    held.next = tile;
  }

  FG_DEVICE static void hold(Held& held, const MatmulWarp& /*warp*/, Origin /*tile*/, TileSums& sums) {
    held.round(sums);
    held.has_next = false;
  }

  template <class Pause>
  FG_DEVICE void send(Held& held, const MatmulWarp& warp, Origin tile, int panel, Pause multiply_on) const {
    barrier_wait(warp.loaded, panel);  // a tile has an even number of phases
    const RoundedPanel at = warp.buffers[0].read(warp.consumer * box_side);
    fence_async_proxy();
    sync_warp();
    if (panel + 1 < matmul_panels) {
      start_load(warp, panel_of(tile, panel + 1));
    } else if (held.has_next) {
      start_load(warp, held.next);
    }
    RoundedPanel& values = held.panels[panel];
    const auto times_slope = [&](int e) { return evaluate<Apply, TanhSigmoid>(values[e], at[e]); };
    set_half(values, 0, times_slope);
    multiply_on();
    set_half(values, 1, times_slope);
    multiply_on();
    warp.send<0>(values, 1, out, panel_of(tile, panel));
  }
};

template <class Apply>
bool with_activation(const MatmulArgs& args) {
  View weight = args.b;
  std::swap(weight.shape[1], weight.shape[2]);
  std::swap(weight.strides[1], weight.strides[2]);
  if (!suits_hopper_matmul(args.out, {args.a, weight, args.activated})) return false;
  start_matmul<false>("matmul_with_activation", args.a, weight,
                      WithActivation<Apply>{matrix_map(args.out, warp_rows), matrix_map(args.activated, warp_rows),
                                            args.bias.as<BFloat16>(), static_cast<int>(args.out.shape[2])});
  return true;
}

template <class Apply>
bool with_slope(const MatmulArgs& args) {
  if (!suits_hopper_matmul(args.out, {args.a, args.b, args.slope_at})) return false;
  start_matmul<true>("matmul_with_slope", args.a, args.b,
                     WithSlope<Apply>{matrix_map(args.out, warp_rows), matrix_map(args.slope_at, warp_rows)});
  return true;
}

}  // namespace

bool multiply_and_activate(const MatmulArgs& args) {
  // With a larger inner size, a separate pass for the activation costs so little that cuBLASLt is the better choice.
  constexpr int64_t deepest = 1536;
  if (!(args.activated || args.slope_at) || args.a.shape[2] > deepest || args.alpha != 1 || args.beta != 0)
    return false;
  switch (args.activation) {
    case Formula::gelu:
      return with_activation<math::formula_gelu>(args);
    case Formula::gelu_backward:
      return with_slope<math::formula_gelu_backward>(args);
    case Formula::relu_squared:
      return with_activation<math::formula_relu_squared>(args);
    case Formula::relu_squared_backward:
      return with_slope<math::formula_relu_squared_backward>(args);
    default:
      return false;
  }
}

}  // namespace flashgrad::detail::cuda
