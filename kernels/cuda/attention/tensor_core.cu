// Launches the mma.sync kernels. `turing` is `tensor_core` with mma.m16n8k8, plain copies in place of cp.async, and
// tiles that fit 64 KiB. With CUDA 13.0 it spills no register, except in the backward pass of a large variant at head
// size 128.
#include <algorithm>

#include "call.h"
#include "tensor_core_backward.h"
#include "tensor_core_forward.h"

namespace flashgrad::detail::cuda::flash {
namespace {

/// Adds up the slices of `dq_sum`, in order, and rounds the result into dq. A thread writes one chunk.
template <class Half>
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
    for (int i = 0; i < 4; ++i) chunk.at[i] = pack_pair<Half>(scale * even.at[i], scale * odd.at[i]);
    *reinterpret_cast<Chunk*>(p.dq.from<Half>(block.head.batch, block.head.head, row, column).data) = chunk;
  }
};

/// The tiles' width. Narrower heads are padded with zeros in shared memory.
int tile_size(const AttentionArgs& args) {
  int size = 32;
  while (size < std::max(args.q.shape[3], args.v.shape[3])) size *= 2;
  return size;
}

SharedBudget budget_for(int size, bool turing) {
  if (turing) return SharedBudget::turing;
  return size > 64 && driver::properties().shared_bytes >= large_shared_bytes ? SharedBudget::large
                                                                              : SharedBudget::usual;
}

template <int Size, SharedBudget Budget = SharedBudget::usual>
Kernels plain_kernels() {
  using Cores = Ampere<BFloat16>;
  return built_in<TensorCoreForward<Cores, Size, Plain<float>>,
                  TensorCoreBackward<Cores, Size, Budget, Plain<float>>>();
}

Kernels kernels(const AttentionArgs& args, int size, SharedBudget budget) {
  if (is_plain(args) && args.q.dtype == bfloat16) {
    if (size == 32) return plain_kernels<32>();
    if (size == 64) return plain_kernels<64>();
    if (size == 128)
      return budget == SharedBudget::large ? plain_kernels<128, SharedBudget::large>() : plain_kernels<128>();
  }
  return on_demand(args, tensor_core_source(args.q.dtype, size, budget));
}

}  // namespace

void tensor_core_forward(const AttentionArgs& args) {
  const bool turing = args.kernel == AttentionKernel::turing;
  const ForwardShape shape = forward_shape(tile_size(args), turing);
  const Kernels entries = kernels(args, shape.size, budget_for(shape.size, turing));
  const Call call(args, entries);
  const size_t shared_bytes = shape.shared_bytes();
  start(entries.forward,
        {"attention_tensor_core", call.query_blocks(shape.rows()), ForwardShape::threads, shared_bytes},
        call.problem());
}

void tensor_core_backward(const AttentionBackwardArgs& args) {
  const int size = tile_size(args.forward);
  const SharedBudget budget = budget_for(size, args.forward.kernel == AttentionKernel::turing);
  const BackwardShape shape = backward_shape(size, budget);
  const Kernels entries = kernels(args.forward, size, budget);
  const BackwardCall call(args, entries, {shape.rows, shape.keys(), size, shift_unit(changes_scores(args.forward))});
  const size_t tables = has_captured_gradients(args.forward) ? shape.warps * sizeof(GradientTable<float>) : 0;
  start(entries.backward,
        {"attention_tensor_core_backward", call.key_blocks() * shape.parts(), shape.warps * warp_size,
         shape.shared_bytes() + tables},
        call.problem());
  with_half_type(args.dq.dtype, [&](auto half) {
    const SumQueryBlocks<decltype(half)> sum{{}, call.problem(), size};
    launch("attention_dq", call.query_blocks(sum.rows()), sum);
  });
  call.finish_captured();
}

}  // namespace flashgrad::detail::cuda::flash
