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

Call::Call(const AttentionArgs& args, const Kernels& kernels) {
  p_.q = head_tensor(args.q);
  p_.k = head_tensor(args.k);
  p_.v = head_tensor(args.v);
  p_.out = head_tensor(args.out);
  p_.lse = args.lse.data;
  p_.batches = static_cast<int>(args.q.shape[0]);
  p_.heads = static_cast<int>(args.q.shape[1]);
  p_.kv_heads = static_cast<int>(args.k.shape[1]);
  p_.queries = p_.q.rows;
  p_.keys = p_.k.rows;
  p_.group = p_.heads / p_.kv_heads;
  p_.reach = args.causal ? p_.keys - p_.queries : p_.keys;
  p_.scale = args.scale;
  p_.dropout = args.dropout;
  p_.single_scale = static_cast<float>(args.scale);
  p_.single_dropout_scale = static_cast<float>(args.dropout.scale);
  if (args.variant == nullptr) return;

  const BoundVariant& variant = *args.variant;
  p_.arguments = variant_arguments(variant);
  if (variant.mask == no_value) return;
  p_.mask = mask_map_shape(p_, variant.program[variant.mask].depends);
  const int64_t cells = int64_t{p_.mask.batches} * p_.mask.heads * p_.mask.rows * p_.mask.columns;
  p_.mask.cells = mask_cells_.emplace(Device::cuda, cells * sizeof(Coverage)).data<Coverage>();
  start(kernels.mask_map, {"attention_mask_map", ceil_div<int64_t>(cells, mask_map_cells), mask_map_threads}, p_);
}

}  // namespace flashgrad::detail::cuda::flash
