#include "call.h"

#include "../jit.h"
#include "mask_map.h"

namespace flashgrad::detail::cuda::flash {
namespace {

bool needs_any_scale(const AttentionArgs& args) { return !(args.scale > 1e-30); }

/// Cells are 64 scores wide, or wider where a row would have more than 1,024 of them. So past 65,536 keys the map grows
/// only linearly with the length.
MaskMap mask_map_shape(const AttentionArgs& args) {
  const unsigned depends = args.variant->program[args.variant->mask].depends;
  const auto size = [](const View& tensor, int dim) { return static_cast<int>(tensor.shape[dim]); };
  int shift = 6;
  while (size(args.k, 2) > (1024 << shift)) ++shift;
  return {.cells = nullptr,
          .batches = (depends & on_batch) != 0 ? size(args.q, 0) : 1,
          .heads = (depends & on_head) != 0 ? size(args.q, 1) : 1,
          .rows = ceil_div(size(args.q, 2), 1 << shift),
          .columns = ceil_div(size(args.k, 2), 1 << shift),
          .shift = shift,
          .bits = nullptr};
}

int64_t cells_of(const MaskMap& map) { return int64_t{map.batches} * map.heads * map.rows * map.columns; }

}  // namespace

bool changes_scores(const AttentionArgs& args) {
  return needs_any_scale(args) || (args.variant != nullptr && args.variant->score != no_value);
}

bool is_plain(const AttentionArgs& args) { return args.variant == nullptr && !needs_any_scale(args); }

// Evaluating a mask that reads tensors would cost Hopper's kernels more than their softmax does, so it is stored as
// bits. But bits grow with the square of the length, so they are stored only while they take at most 64 bytes for each
// query of each head. Calls of other dtypes may share the map, so this must not depend on the kernel.
bool keeps_mask_bits(const AttentionArgs& args) {
  const BoundVariant* variant = args.variant;
  if (variant == nullptr || variant->mask == no_value || !variant->program[variant->mask].reads) return false;
  const MaskMap map = mask_map_shape(args);
  const int64_t queries = args.q.shape[0] * args.q.shape[1] * args.q.shape[2];
  return driver::properties().compute_capability == 90 && 1 << map.shift == CellBits::side &&
         cells_of(map) * int64_t{sizeof(CellBits)} <= 64 * queries;
}

bool has_captured_gradients(const AttentionArgs& args) {
  return args.variant != nullptr && !args.variant->read_gradients.empty();
}

bool in_whole_chunks(const View& tensor) {
  bool whole = tensor.is_aligned(16) && tensor.shape[3] % 8 == 0;
  for (int dim = 0; dim < 3; ++dim) whole = whole && (tensor.shape[dim] == 1 || tensor.strides[dim] % 8 == 0);
  return whole;
}

HeadTensor head_tensor(const View& view) {
  return {view.data,
          view.strides[0],
          view.strides[1],
          view.strides[2],
          static_cast<int>(view.shape[2]),
          static_cast<int>(view.shape[3])};
}

Kernels on_demand(const AttentionArgs& args, const KernelSource& source) {
  const auto& functions = compiled(source_text(source, args.variant, source.tensor_cores && needs_any_scale(args)),
                                   {"attention_forward", "attention_backward", "attention_mask_map"});
  return {functions[0], functions[1], functions[2]};
}

Problem problem_of(const AttentionArgs& args) {
  Problem p{};
  p.q = head_tensor(args.q);
  p.k = head_tensor(args.k);
  p.v = head_tensor(args.v);
  p.out = head_tensor(args.out);
  p.lse = args.lse.data;
  p.shift = args.correction.data;
  p.batches = static_cast<int>(args.q.shape[0]);
  p.heads = static_cast<int>(args.q.shape[1]);
  p.kv_heads = static_cast<int>(args.k.shape[1]);
  p.queries = p.q.rows;
  p.keys = p.k.rows;
  p.group = p.heads / p.kv_heads;
  p.reach = args.causal ? p.keys - p.queries : p.keys;
  p.scale = args.scale;
  p.dropout = args.dropout;
  p.single_scale = static_cast<float>(args.scale);
  p.single_dropout_scale = static_cast<float>(args.dropout.scale);
  if (args.variant != nullptr) p.arguments = variant_arguments(*args.variant);
  return p;
}

Call::Call(const AttentionArgs& args, const Kernels& kernels) : p_(problem_of(args)) {
  if (args.variant == nullptr || args.variant->mask == no_value) return;
  p_.mask = mask_map_shape(args);
  const int64_t cells = cells_of(p_.mask);
  const int64_t bits_bytes = keeps_mask_bits(args) ? cells * int64_t{sizeof(CellBits)} : 0;
  const auto point_at = [&](void* memory) {
    p_.mask.bits = bits_bytes > 0 ? static_cast<CellBits*>(memory) : nullptr;
    p_.mask.cells = reinterpret_cast<Coverage*>(static_cast<char*>(memory) + bits_bytes);
  };
  point_at(args.variant->mask_map->get(bits_bytes + cells * sizeof(Coverage), [&](void* memory) {
    point_at(memory);
    start(kernels.mask_map, {"attention_mask_map", ceil_div<int64_t>(cells, mask_map_cells), mask_map_threads}, p_);
  }));
}

}  // namespace flashgrad::detail::cuda::flash
