// The profiler's name for each kernel call, and the FLOPs and bytes that it counts for it.
#pragma once

#include "../check.h"
#include "../expr/fused.h"
#include "backend.h"

namespace flashgrad::detail {

struct Cost {
  std::string name;
  double bytes = 0;
  double flops = 0;
};

/// Broadcast elements count once.
inline double bytes_of(std::span<const View> views) {
  double total = 0;
  for (const View& view : views) {
    double bytes = view ? element_size(view.dtype) : 0;
    for (int i = 0; i < view.shape.size(); ++i) {
      if (view.strides[i] != 0 || view.shape[i] == 0) bytes *= static_cast<double>(view.shape[i]);
    }
    total += bytes;
  }
  return total;
}

/// The cost of a memory-bound kernel: its operands' bytes. It is named with the first operand's dtype.
inline Cost moving(const char* kernel, const std::vector<View>& operands) {
  return {message("{} {}", kernel, operands[0].dtype), bytes_of(operands)};
}

inline Cost cost_of(const char* kernel, const ReduceArgs& a) { return moving(kernel, {a.in, a.out}); }
inline Cost cost_of(const char* kernel, const ScanArgs& a) { return moving(kernel, {a.in, a.out}); }
inline Cost cost_of(const char* kernel, const SortArgs& a) { return moving(kernel, {a.in, a.positions}); }
inline Cost cost_of(const char* kernel, const IndexArgs& a) { return moving(kernel, {a.items, a.items, a.index}); }
inline Cost cost_of(const char* kernel, const RowsArgs& a) { return moving(kernel, {a.items, a.items, a.index}); }
inline Cost cost_of(const char* kernel, const GenerateArgs& a) { return moving(kernel, {a.out}); }
inline Cost cost_of(const char* kernel, const DropoutArgs& a) { return moving(kernel, {a.in, a.out}); }
inline Cost cost_of(const char* kernel, const NormArgs& a) { return moving(kernel, {a.x, a.branch, a.sum, a.out}); }
inline Cost cost_of(const char* kernel, const CrossEntropyArgs& a) { return moving(kernel, {a.logits, a.gradient}); }
inline Cost cost_of(const char* kernel, const RotaryArgs& a) { return moving(kernel, {a.x, a.dout, a.out}); }
inline Cost cost_of(const char* kernel, const SumOfSquaresArgs& a) { return {kernel, bytes_of(a.tensors)}; }

inline Cost cost_of(const char* kernel, const FusedArgs& a) {
  Cost cost{message("{}{} {}", kernel, a.parts.empty() ? "" : "(" + a.parts + ")", a.views().front().dtype),
            bytes_of(a.outputs) + bytes_of(a.program->tensors)};
  for (size_t i = 0; i < a.inputs.size(); ++i) cost.bytes += a.is_mask(i) ? 0 : bytes_of({&a.inputs[i], 1});
  return cost;
}

inline Cost cost_of(const char* kernel, const SoftmaxArgs& a) { return moving(kernel, {a.in, a.dout, a.out}); }
inline Cost cost_of(const char* kernel, const ColumnsArgs& a) { return moving(kernel, {a.images, a.columns}); }
inline Cost cost_of(const char* kernel, const ResampleArgs& a) { return moving(kernel, {a.in, a.out}); }

inline Cost cost_of(const char* kernel, const MaxPoolArgs& a) {
  return moving(kernel, {a.images, a.pooled, a.positions});
}

/// The inputs are read once for the sums, and again for the result.
inline Cost cost_of(const char* kernel, const ChannelNormArgs& a) {
  return moving(kernel, {a.x, a.dout, a.x, a.dout, a.out});
}

inline Cost cost_of(const char* kernel, const RecurrenceArgs& a) {
  Cost cost = moving(kernel, {a.output});
  for (const RecurrenceArgs::Direction& d : a.directions) {
    cost.bytes += bytes_of(std::array{d.weight, d.gates, d.h_before, d.kept, d.dgates, d.dstate_share});
    cost.flops += 2 * static_cast<double>(d.gates.numel() * d.weight.shape[1]);
  }
  return cost;
}

inline Cost cost_of(const char* kernel, const LinearCrossEntropyArgs& a) {
  Cost cost = moving(kernel, {a.x, a.weight, a.loss.logits});
  cost.flops = 2 * static_cast<double>(a.loss.logits.numel() * a.x.shape[1]);
  return cost;
}

inline Cost cost_of(const char* kernel, const ConvolutionArgs& a) {
  return {message("{} {} {} {}", kernel, a.x.dtype, a.x.shape, a.weight.shape),
          bytes_of(std::array{a.x, a.weight, a.out}),
          2 * static_cast<double>(a.out.numel() * a.weight.shape.sub(1, 4).numel())};
}

inline Cost cost_of(const char* /*kernel*/, const MapArgs& a) {
  return moving(formula_name(a.formula), {a.out, a.inputs[0], a.inputs[1], a.inputs[2]});
}

inline Cost cost_of(const char* kernel, const NormBackwardArgs& a) {
  return moving(kernel, {a.x, a.dout, a.dsum, a.dx, a.dbranch});
}

/// The factor is nearly always 1, and then the values are not touched.
inline Cost cost_of(const char* kernel, const RescaleArgs& a) {
  return {message("{} {}", kernel, a.values.dtype), static_cast<double>(a.factor.bytes())};
}

inline Cost cost_of(const char* kernel, const AdamWArgs& a) {
  Cost cost{kernel};
  for (const AdamWSlot& s : a.slots) {
    cost.bytes += 2 * bytes_of(std::array{s.value, s.mean, s.square}) + bytes_of(std::array{s.grad, s.low_precision});
  }
  return cost;
}

inline Cost cost_of(const char* kernel, const MuonArgs& a) {
  Cost cost{kernel};
  for (const MuonSlot& s : a.slots) {
    cost.bytes += bytes_of(std::array{s.value, s.value, s.matrices, a.applies ? s.low_precision : s.grad});
  }
  return cost;
}

inline Cost cost_of(const char* /*kernel*/, const SourceKernelArgs& a) { return {a.name, a.bytes}; }

/// Counted as for the token-by-token recurrence: reading the state, writing to it, and perhaps erasing from it.
inline Cost cost_of(const char* kernel, const LinearAttentionArgs& a) {
  return {message("{} {} {}", kernel, a.q.dtype, a.q.shape), bytes_of(std::array{a.out, a.q, a.k, a.v, a.kept}),
          (a.beta ? 6 : 4) * static_cast<double>(a.q.numel() * a.v.shape[3])};
}

inline Cost cost_of(const char* kernel, const LinearAttentionBackwardArgs& a) {
  const Cost forward = cost_of(kernel, a.forward);
  return {forward.name, forward.bytes + bytes_of(std::array{a.dout, a.dq, a.dk, a.dv}), 2 * forward.flops};
}

inline Cost cost_of(const char* kernel, const MatmulArgs& a) {
  const Shape& size = a.out.shape;
  const int64_t depth = a.a.shape[2];
  const std::string batch = size[0] == 1 ? "" : message("{} x ", size[0]);
  return {message("{} {} {}[{} x {}] [{} x {}]", kernel, a.a.dtype, batch, size[1], depth, depth, size[2]),
          bytes_of(std::array{a.out, a.a, a.b, a.bias, a.activated, a.slope_at, a.addend}),
          2 * static_cast<double>(size.numel() * depth)};
}

/// What a variant's mask skips is not known here, and counts as done.
inline Cost cost_of(const char* kernel, const AttentionArgs& a) {
  const auto queries = static_cast<double>(a.q.shape[2]);
  const auto keys = static_cast<double>(a.k.shape[2]);
  const double rows = std::min(queries, keys);
  const double scores = a.causal ? rows * keys - rows * (rows - 1) / 2 : queries * keys;
  return {message("{} {} {}", kernel, a.q.dtype, a.q.shape), bytes_of(std::array{a.out, a.q, a.k, a.v}),
          2 * scores * static_cast<double>(a.q.shape[0] * a.q.shape[1] * (a.q.shape[3] + a.v.shape[3]))};
}

/// The position is not known here, so the whole cache counts.
inline Cost cost_of(const char* kernel, const CachedAttentionArgs& a) { return cost_of(kernel, a.attention); }

inline Cost cost_of(const char* kernel, const SampleArgs& a) { return moving(kernel, {a.logits}); }

inline Cost cost_of(const char* kernel, const SwigluArgs& a) {
  return {message("{} {} {} {}", kernel, a.x.dtype, a.x.shape, a.weight.shape),
          bytes_of(std::array{a.out, a.x, a.weight, a.bias}), 2 * static_cast<double>(a.x.shape[0] * a.weight.numel())};
}

/// Backward has five matmuls where forward has two.
inline Cost cost_of(const char* kernel, const AttentionBackwardArgs& a) {
  const Cost forward = cost_of(kernel, a.forward);
  return {forward.name, 2 * forward.bytes, 2.5 * forward.flops};
}

}  // namespace flashgrad::detail
