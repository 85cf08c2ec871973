#pragma once

#include "../autograd/fusion.h"
#include "../tensor/impl.h"

namespace flashgrad::detail {

/// Runs `ops`, which pass over tensors like `x`, with fusion on if that pays and the caller has not chosen. A small
/// tensor does not repay the planning, and on a GPU it would start a compiler.
template <class Ops>
auto fused_if_large(const Tensor& x, Ops ops) {
  constexpr int64_t fewest_elements = 1 << 16;
  if (fusion::mode().has_value() || x.device() != Device::cpu || x.numel() < fewest_elements) return ops();
  const Fusion fusion;
  return ops();
}

}  // namespace flashgrad::detail
