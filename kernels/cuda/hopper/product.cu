// A product with an activation, or with an activation's slope, in one kernel. The two consumers take tiles of the
// output in turns, so that one's activation runs during the other's product and costs next to nothing.
#include "product.h"

#include "../launch.h"
#include "../quick.h"
#include "pipeline.h"

namespace flashgrad::detail::cuda {
namespace {

constexpr int product_side = 2 * box_side;

/// Forward, `b` lies as a weight does in `linear`, and `extra` receives the activation. Backward, it lies the other
/// way, and the slope is taken at `extra`.
template <class Apply>
struct ActivatedProduct : HopperKernel {
  static constexpr bool backward = Apply::operands == 2;
  static constexpr unsigned stages = 5;
  using HalfTile = PanelTile<BFloat16, box_side, product_side>;
  using Sums = float[product_side / 2];

  struct Shared {
    PanelTile<BFloat16, product_side, box_side> a[stages];
    std::conditional_t<backward, HalfTile, PanelTile<BFloat16, product_side, box_side>> b[stages];
    HalfTile outgoing[consumers][2];
    Channel<stages, 1> factors;
    Barrier extra_loaded[consumers];

    FG_DEVICE void init() {
      factors.init();
      for (Barrier& barrier : extra_loaded) barrier_init(barrier, 1);
    }
  };

  TensorMap a, b, out, extra;
  const BFloat16* bias;
  int columns;
  unsigned tiles, tiles_across, steps;

  FG_DEVICE void operator()() const {
    if constexpr (hopper_target) run_roles(*this, 1);
  }

  FG_DEVICE Origin origin_of(unsigned tile) const {
    return {0, 0, static_cast<int>(tile / tiles_across) * product_side,
            static_cast<int>(tile % tiles_across) * product_side};
  }

  FG_DEVICE void produce(Shared& shared) const {
    unsigned turn = 0;
    for (unsigned tile = block_index(); tile < tiles; tile += block_count()) {
      const Origin origin = origin_of(tile);
      for (int depth = 0; depth < static_cast<int>(steps) * box_side; depth += box_side, ++turn) {
        Barrier& loaded = shared.factors.reserve(turn, sizeof shared.a[0] + sizeof shared.b[0]);
        shared.a[turn % stages].start_load(a, {0, 0, origin.row, depth}, loaded);
        shared.b[turn % stages].start_load(
            b, backward ? Origin{0, 0, depth, origin.column} : Origin{0, 0, origin.column, depth}, loaded);
      }
    }
  }

  FG_DEVICE void consume(Shared& shared, int consumer) const {
    HalfTile(&outgoing)[2] = shared.outgoing[consumer];
    if (consumer == 1) pass_turn(consumer);
    for (unsigned round = consumer;; round += consumers) {
      const unsigned tile = block_index() + round * block_count();
      if (tile >= tiles) break;
      const Origin upper = origin_of(tile);
      const Origin lower = {0, 0, upper.row + box_side, upper.column};
      if (backward && is_leader()) {
        bulk_wait_read();
        barrier_expect(shared.extra_loaded[consumer], sizeof outgoing);
        outgoing[0].start_load(extra, upper, shared.extra_loaded[consumer]);
        outgoing[1].start_load(extra, lower, shared.extra_loaded[consumer]);
      }

#if defined(__CUDACC__) && __CUDACC_VER_MAJOR__ < 13
      Sums sums[2] = {};
      pin(sums);  // or else CUDA 12's assembler makes each product wait for the one before
#else
      Sums sums[2];
#endif
      await_turn(consumer);
      for (unsigned step = 0; step < steps; ++step) {
        const unsigned turn = round * steps + step;
        start_step(shared, turn, step > 0, sums);
        await_products<1>();
        if (step > 0) shared.factors.release(turn - 1);
      }
      if (tile + block_count() < tiles) pass_turn(consumer);
      await_products<0>(sums);
      shared.factors.release((round + 1) * steps - 1);

      if constexpr (backward) {
        barrier_wait(shared.extra_loaded[consumer], round / consumers);
        send_with_slope(outgoing[0], consumer, sums[0], upper);
        send_with_slope(outgoing[1], consumer, sums[1], lower);
      } else {
        if (bias != nullptr) add_bias(sums, upper.column);
        send_with_activation(outgoing, consumer, sums[0], upper);
        send_with_activation(outgoing, consumer, sums[1], lower);
      }
    }
    if (is_leader()) bulk_wait_read();
  }

  FG_DEVICE static void start_step(Shared& shared, unsigned turn, bool add, Sums (&sums)[2]) {
    const auto& left = shared.a[turn % stages];
    const auto& right = shared.b[turn % stages];
    shared.factors.await(turn);
    wgmma_fence();
    FG_UNROLL
    for (int part = 0; part < box_side / 16; ++part) {
      FG_UNROLL
      for (int half = 0; half < 2; ++half) {
        wgmma<BFloat16, false, backward>(sums[half], left.across(part, half * box_side),
                                         backward ? right.down(part) : right.across(part), add || part > 0);
      }
    }
    wgmma_commit();
  }

  FG_DEVICE void add_bias(Sums (&sums)[2], int first_column) const {
    FG_UNROLL
    for (int e = 0; e < product_side / 2; ++e) {
      const int column = first_column + strip_column(e);
      const float term = column < columns ? convert<float>(bias[column]) : 0;
      sums[0][e] += term;
      sums[1][e] += term;
    }
  }

  /// The activation is of the rounded product, which is what backward will find.
  FG_DEVICE void send_with_activation(HalfTile (&through)[2], int consumer, Sums& sums, Origin to) const {
    const RoundedStrip<BFloat16, product_side> rounded(sums);
    FG_UNROLL
    for (int e = 0; e < product_side / 2; ++e) sums[e] = evaluate<Apply>(rounded[e]);
    RoundedStrip<BFloat16, product_side> activated(sums);
    pin(activated.fragments);  // computed before the wait
    if (is_leader()) bulk_wait_read();
    sync_consumer(consumer);  // the previous half has left
    through[0].write(0, rounded);
    through[1].write(0, activated);
    sync_consumer(consumer);  // this one is whole
    if (!is_leader()) return;
    through[0].start_store(0, out, to);
    through[1].start_store(0, extra, to);
  }

  /// A warp overwrites only the rows that it has read.
  FG_DEVICE void send_with_slope(HalfTile& through, int consumer, Sums& sums, Origin to) const {
    const RoundedStrip<BFloat16, product_side> inputs = through.read(0);
    FG_UNROLL
    for (int e = 0; e < product_side / 2; ++e) sums[e] = evaluate<Apply>(sums[e], inputs[e]);
    through.write(0, RoundedStrip<BFloat16, product_side>(sums));
    sync_consumer(consumer);
    if (is_leader()) through.start_store(0, out, to);
  }
};

View transposed(View matrix) {
  std::swap(matrix.shape[1], matrix.shape[2]);
  std::swap(matrix.strides[1], matrix.strides[2]);
  return matrix;
}

bool has_aligned_rows(const View& matrix) {
  return matrix.dtype == bfloat16 && matrix.strides[2] == 1 && matrix.strides[1] % 8 == 0 && matrix.shape[2] % 8 == 0 &&
         matrix.is_aligned(16);
}

TensorMap map_of_matrix(View matrix) {
  matrix.shape.insert(0, 1);
  matrix.strides.insert(0, 0);
  TensorMap map;
  driver::tensor_map(map, matrix, box_side, box_side);
  return map;
}

template <class Apply>
void start_product(const MatmulArgs& args, const View& b, const View& extra) {
  using Kernel = ActivatedProduct<Apply>;
  const auto count = [](int64_t size, int64_t each) { return static_cast<unsigned>(ceil_div(size, each)); };
  const unsigned across = count(args.out.shape[2], product_side);
  const unsigned tiles = across * count(args.out.shape[1], product_side);
  launch("activated_product", std::min<int64_t>(tiles, driver::properties().multiprocessors),
         Kernel{{},
                map_of_matrix(args.a),
                map_of_matrix(b),
                map_of_matrix(args.out),
                map_of_matrix(extra),
                args.bias.as<BFloat16>(),
                static_cast<int>(args.out.shape[2]),
                tiles,
                across,
                count(args.a.shape[2], box_side)},
         sizeof(typename Kernel::Shared));
}

}  // namespace

bool multiply_and_activate(const MatmulArgs& args) {
  // In a deeper product, cuBLASLt's larger tiles gain more than the activation's own pass costs.
  constexpr int64_t deepest = 1536;
  constexpr int64_t most_rows = int64_t{1} << 30;
  const bool backward = static_cast<bool>(args.slope_at);
  const View& extra = backward ? args.slope_at : args.activated;
  const View b = backward ? args.b : transposed(args.b);
  const int64_t rows = args.out.shape[1];
  const bool pays = extra && rows >= product_side && args.a.shape[2] <= deepest;
  const bool plain = args.out.shape[0] == 1 && args.alpha == 1 && args.beta == 0 && rows <= most_rows;
  if (!pays || !plain || driver::properties().compute_capability != 90) return false;
  if (!has_aligned_rows(args.a) || !has_aligned_rows(b) || !has_aligned_rows(args.out) || !has_aligned_rows(extra)) {
    return false;
  }
  switch (args.activation) {
    case Formula::gelu:
      return start_product<math::formula_gelu>(args, b, extra), true;
    case Formula::gelu_backward:
      return start_product<math::formula_gelu_backward>(args, b, extra), true;
    case Formula::relu_squared:
      return start_product<math::formula_relu_squared>(args, b, extra), true;
    case Formula::relu_squared_backward:
      return start_product<math::formula_relu_squared_backward>(args, b, extra), true;
    default:
      return false;
  }
}

}  // namespace flashgrad::detail::cuda
