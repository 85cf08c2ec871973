// A linear layer on at most 8 rows, as in decoding, with its bias and activation. It takes any floating dtype but
// float64, and an input width that is a multiple of 8, up to 65,536.
//
// Its time is that of reading the weight, so each thread starts many loads of 16 bytes before it uses one, and each
// element that it reads serves all the rows. A group of warps takes two rows of the weight that lie half the matrix
// apart, as a gate and its value do in SwiGLU.
#include "few_rows.h"

#include "grid.h"
#include "warp.h"

namespace flashgrad::detail::cuda {
namespace {

constexpr int few_rows_warps = 4;

/// The epilogue: that of MatmulArgs, or SwiGLU.
struct FewRowsOutput {
  Elements out, bias, addend, activated;
  float alpha, beta;
  bool is_gelu;  ///< otherwise the activation is the squared ReLU
  bool is_swiglu;

  FG_DEVICE float biased(float sum, int column) const {
    return alpha * sum + (bias.data != nullptr ? bias.read<float>(column) : 0);
  }

  template <class T>
  FG_DEVICE void write(int row, int column, int columns, float sum) const {
    const int64_t at = int64_t{row} * columns + column;
    float value = biased(sum, column);
    if (beta != 0) value += beta * addend.read<float>(at);
    out.write(at, value);
    if (activated.data == nullptr) return;
    if (out.dtype != float32) value = rounded<T>(value);
    activated.write(at, is_gelu ? evaluate<math::formula_gelu>(value) : evaluate<math::formula_relu_squared>(value));
  }

  template <class T>
  FG_DEVICE void write_pair(int row, int pair, int columns, float first, float second) const {
    const int pairs = ceil_div(columns, 2);
    if (is_swiglu) {
      const float gate = rounded<T>(evaluate<math::formula_silu>(rounded<T>(biased(first, pair))));
      return out.write(int64_t{row} * pairs + pair, gate * rounded<T>(biased(second, pairs + pair)));
    }
    write<T>(row, pair, columns, first);
    if (pairs + pair < columns) write<T>(row, pairs + pair, columns, second);
  }

  template <class T>
  static FG_DEVICE float rounded(float value) {
    return convert<float>(convert<T>(value));
  }
};

/// Sums each of `Count` values over the warp, and gives lane l the sum numbered l * Count / 32. At each step two lanes
/// each keep half of the values and exchange the rest, which takes far fewer shuffles than one sum after another.
template <int Count, int Step = warp_size / 2>
FG_DEVICE float reduce_scatter(const Pack<float, Count>& values) {
  if constexpr (Step == 0) {
    return values[0];
  } else if constexpr (Count == 1) {
    return reduce_scatter<1, Step / 2>({{values[0] + shuffle_xor(values[0], Step)}});
  } else {
    const bool is_upper = (lane_index() & Step) != 0;
    return reduce_scatter<Count / 2, Step / 2>(make_pack<Count / 2>([&](int i) {
      const float lower = values[i], upper = values[Count / 2 + i];
      return (is_upper ? upper : lower) + shuffle_xor(is_upper ? lower : upper, Step);
    }));
  }
}

template <class T, int Rows>
struct FewRows : KernelOf<few_rows_warps * warp_size> {
  static constexpr int pack = 16 / sizeof(T);
  static constexpr int packs_in_flight = 4;  ///< of each of the two rows of the weight
  using WarpSums = float[few_rows_warps][2 * Rows];

  const T *x, *weight;
  int64_t x_stride, weight_stride;
  int rows, columns, depth;
  int warps_per_pair;
  FewRowsOutput output;

  FG_DEVICE int pairs() const { return ceil_div(columns, 2); }
  FG_DEVICE int first_pair() const { return block_index() * (few_rows_warps / warps_per_pair); }

  /// This thread's share of each row's two sums. A pair or a row past the last one repeats the last.
  FG_DEVICE Pack<float, 2 * Rows> multiply() const {
    const int pair = first_pair() + warp_index() / warps_per_pair;
    const T* lines[2] = {weight + (pair < columns ? pair : columns - 1) * weight_stride,
                         weight + (pairs() + pair < columns ? pairs() + pair : columns - 1) * weight_stride};
    const int step = warps_per_pair * warp_size * pack;
    Pack<float, 2 * Rows> sums{};
    for (int first = thread_index() * pack % step; first < depth; first += packs_in_flight * step) {
      const auto fetched = make_pack<2 * packs_in_flight>([&](int i) {
        const int at = first + i / 2 * step;
        return at < depth ? fetch<pack>(lines[i % 2] + at) : Stored<T, pack>{};
      });
      FG_UNROLL
      for (int i = 0; i < packs_in_flight; ++i) {
        const int at = first + i * step;
        const Pack<float, pack> low = fetched[2 * i].values(), high = fetched[2 * i + 1].values();
        FG_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const T* from = x + (row < rows ? row : rows - 1) * x_stride + at;
          const Pack<float, pack> left = (at < depth ? fetch<pack>(from) : Stored<T, pack>{}).values();
          FG_UNROLL
          for (int k = 0; k < pack; ++k) {
            sums[2 * row] += left[k] * low[k];
            sums[2 * row + 1] += left[k] * high[k];
          }
        }
      }
    }
    return sums;
  }

  FG_DEVICE void operator()() const {
    constexpr int lanes_per_sum = warp_size / (2 * Rows);
    auto& of_warp = shared_memory<WarpSums>();
    const float sum = reduce_scatter(multiply());
    if (lane_index() % lanes_per_sum == 0) of_warp[warp_index()][lane_index() / lanes_per_sum] = sum;
    sync_block();

    const int row = thread_index() % Rows, pair_in_block = thread_index() / Rows;
    const int first_warp = pair_in_block * warps_per_pair, pair = first_pair() + pair_in_block;
    if (first_warp >= few_rows_warps || pair >= pairs() || row >= rows) return;
    float first = 0, second = 0;
    for (int warp = first_warp; warp < first_warp + warps_per_pair; ++warp) {
      first += of_warp[warp][2 * row];
      second += of_warp[warp][2 * row + 1];
    }
    output.write_pair<T>(row, pair, columns, first, second);
  }
};

/// For matrices x [rows, depth] and weight [columns, depth].
bool start_few_rows(const View& x, const View& weight, const FewRowsOutput& output) {
  const int64_t rows = x.shape[0], depth = x.shape[1], columns = weight.shape[0];
  // A block reads its whole depth, so a long dot product is better left to cuBLASLt, which can split it.
  if (rows > few_rows || depth > 1 << 16 || columns > 1 << 30 || !in_packs({x, weight})) return false;
  // Long rows get more warps, so that a weight of few rows still keeps enough loads in flight.
  const int warps_per_pair = threads_for(ceil_div<int64_t>(depth * element_size(x.dtype), 2048), few_rows_warps);
  const auto start = [&](auto type, auto most_rows) {
    using T = decltype(type);
    using Kernel = FewRows<T, most_rows>;
    launch("few_rows", ceil_div<int64_t>(columns, 2 * few_rows_warps / warps_per_pair),
           Kernel{{},
                  x.as<T>(),
                  weight.as<T>(),
                  x.strides[0],
                  weight.strides[0],
                  static_cast<int>(rows),
                  static_cast<int>(columns),
                  static_cast<int>(depth),
                  warps_per_pair,
                  output},
           sizeof(typename Kernel::WarpSums));
  };
  const auto start_for_rows = [&](auto type) {
    if (rows == 1) return start(type, std::integral_constant<int, 1>());
    rows <= 4 ? start(type, std::integral_constant<int, 4>()) : start(type, std::integral_constant<int, few_rows>());
  };
  is_half(x.dtype) ? with_half_type(x.dtype, start_for_rows) : start_for_rows(float{});
  return true;
}

}  // namespace

bool multiply_few_rows(const MatmulArgs& args) {
  const bool is_gelu = args.activation == Formula::gelu;
  if (args.out.shape[0] != 1 || args.slope_at) return false;
  if (args.activated && !is_gelu && args.activation != Formula::relu_squared) return false;
  const View &a = args.a, &b = args.b;
  return start_few_rows({a.data, a.dtype, a.shape.sub(1, 3), a.strides.sub(1, 3)},
                        {b.data, b.dtype, {b.shape[2], b.shape[1]}, {b.strides[2], b.strides[1]}},
                        {.out = elements(args.out),
                         .bias = elements(args.bias),
                         .addend = elements(args.addend ? args.addend : args.out),
                         .activated = elements(args.activated),
                         .alpha = static_cast<float>(args.alpha),
                         .beta = static_cast<float>(args.beta),
                         .is_gelu = is_gelu});
}

bool CudaBackend::swiglu(const SwigluArgs& args) {
  return start_few_rows(args.x, args.weight,
                        {.out = elements(args.out), .bias = elements(args.bias), .alpha = 1, .is_swiglu = true});
}

}  // namespace flashgrad::detail::cuda
