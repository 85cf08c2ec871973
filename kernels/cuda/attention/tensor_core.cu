// Starts the mma.sync kernels.
#include <algorithm>

#include "call.h"
#include "tensor_core_backward.h"
#include "tensor_core_forward.h"

namespace flashgrad::detail::cuda::flash {
namespace {

/// Adds up the slices of `dq_sum`, in order, and rounds the result into dq. A thread writes one chunk.
struct SumQueryBlocks : KernelOf<256> {
  using Four = Aligned<float, 4>;

  Problem p;
  int size;  ///< the columns of `dq_sum`

  /// A block takes this many rows of one head.
  FG_PORTABLE int rows() const { return threads / (size / 8); }

  FG_DEVICE void operator()() const {
    const auto block = QueryBlock<Plain<float>>::at(p, block_index(), rows());
    const int row = block.first_row + thread_index() / (size / 8);
    const int column = thread_index() % (size / 8) * 8;
    if (row >= p.queries || column >= p.dq.columns) return;

    // Four successive lanes held the chunk: its even columns in one element, and its odd ones in the next.
    const int element = column / 8 % 2 * 4 + row / 8 % 2 * 2;
    const int64_t block_row = block.head.index() * p.padded_queries + row / 16 * 16;
    const float* terms = static_cast<float*>(p.dq_sum) + dq_block_offset(block_row, column / 16 * 16, size) +
                         (element * warp_size + row % 8 * 4);
    Four even = {};
    Four odd = {};
    for (int slice = 0; slice < p.slices; ++slice, terms += p.slice_stride) {
      const Four more_even = *reinterpret_cast<const Four*>(terms);
      const Four more_odd = *reinterpret_cast<const Four*>(terms + warp_size);
      FG_UNROLL
      for (int i = 0; i < 4; ++i) {
        even.at[i] += more_even.at[i];
        odd.at[i] += more_odd.at[i];
      }
    }
    const float scale = p.single_scale;
    Chunk chunk;
    FG_UNROLL
    for (int i = 0; i < 4; ++i) chunk.at[i] = pack_bfloat16(scale * even.at[i], scale * odd.at[i]);
    *reinterpret_cast<Chunk*>(p.dq.from<BFloat16>(block.head.batch, block.head.head, row, column).data) = chunk;
  }
};

/// The tiles' width. Narrower heads are padded with zeros in shared memory.
int tile_size(const AttentionArgs& args) {
  int size = 32;
  while (size < std::max(args.q.shape[3], args.v.shape[3])) size *= 2;
  return size;
}

bool is_roomy(int size) { return size > 64 && driver::properties().shared_bytes >= roomy_shared_bytes; }

template <int Size, bool Roomy>
Kernels plain_kernels() {
  return built_in<TensorCoreForward<Size, Plain<float>>, TensorCoreBackward<Size, Roomy, Plain<float>>>();
}

Kernels kernels(const AttentionArgs& args, int size) {
  if (is_plain(args)) {
    if (size == 32) return plain_kernels<32, false>();
    if (size == 64) return plain_kernels<64, false>();
    if (size == 128) return is_roomy(size) ? plain_kernels<128, true>() : plain_kernels<128, false>();
  }
  const std::string width = std::to_string(size);
  const std::string roomy = is_roomy(size) ? "true" : "false";
  return on_demand(args, {.family = "tensor_core",
                          .forward = "TensorCoreForward<" + width + ", Variant>",
                          .backward = "TensorCoreBackward<" + width + ", " + roomy + ", Variant>",
                          .tensor_cores = true});
}

}  // namespace

void tensor_core_forward(const AttentionArgs& args) {
  const ForwardShape shape = forward_shape(tile_size(args));
  const Kernels entries = kernels(args, shape.size);
  const Call call(args, entries);
  const size_t shared_bytes = shape.shared_bytes();
  start(entries.forward,
        {"attention_tensor_core", call.query_blocks(shape.rows()), ForwardShape::threads, shared_bytes},
        call.problem());
}

void tensor_core_backward(const AttentionBackwardArgs& args) {
  const int size = tile_size(args.forward);
  const BackwardShape shape = backward_shape(size, is_roomy(size));
  const Kernels entries = kernels(args.forward, size);
  const BackwardCall call(args, entries, {shape.rows, shape.keys(), size, shift_unit(changes_scores(args.forward))});
  const size_t tables = has_captured_gradients(args.forward) ? shape.warps * sizeof(GradientTable<float>) : 0;
  start(entries.backward,
        {"attention_tensor_core_backward", call.key_blocks() * shape.parts(), shape.warps * warp_size,
         shape.shared_bytes() + tables},
        call.problem());
  const SumQueryBlocks sum{{}, call.problem(), size};
  launch("attention_dq", call.query_blocks(sum.rows()), sum);
  call.finish_captured();
}

}  // namespace flashgrad::detail::cuda::flash
