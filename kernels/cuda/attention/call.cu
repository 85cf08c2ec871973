#include "call.h"

#include "../jit.h"
#include "mask_map.h"

namespace flashgrad::detail::cuda::flash {
namespace {

bool needs_any_scale(const AttentionArgs& args) { return !(args.scale > 1e-30); }

/// Cells are 64 scores wide, or wider where a row would have more than 1,024. So the map grows linearly in the end.
MaskMap mask_map_shape(const Problem& p, unsigned depends) {
  int shift = 6;
  while (p.keys > (1024 << shift)) ++shift;
  return {.cells = nullptr,
          .batches = (depends & on_batch) != 0 ? p.batches : 1,
          .heads = (depends & on_head) != 0 ? p.heads : 1,
          .rows = ceil_div(p.queries, 1 << shift),
          .columns = ceil_div(p.keys, 1 << shift),
          .shift = shift};
}

}  // namespace

bool changes_scores(const AttentionArgs& args) {
  return needs_any_scale(args) || (args.variant != nullptr && args.variant->score != no_value);
}

bool is_plain(const AttentionArgs& args) { return args.variant == nullptr && !needs_any_scale(args); }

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
  const BoundVariant& variant = *args.variant;
  p_.mask = mask_map_shape(p_, variant.program[variant.mask].depends);
  const int64_t cells = int64_t{p_.mask.batches} * p_.mask.heads * p_.mask.rows * p_.mask.columns;
  p_.mask.cells = static_cast<Coverage*>(variant.mask_map->get(cells * sizeof(Coverage), [&](void* memory) {
    p_.mask.cells = static_cast<Coverage*>(memory);
    start(kernels.mask_map, {"attention_mask_map", ceil_div<int64_t>(cells, mask_map_cells), mask_map_threads}, p_);
  }));
}

}  // namespace flashgrad::detail::cuda::flash
