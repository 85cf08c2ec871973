#pragma once

#include "../autograd/fusion.h"
#include "../tensor/impl.h"

namespace flashgrad::detail {

/// Runs `ops` with fusion on if `x` is a large CPU tensor and the caller has no Fusion scope. For a small tensor,
/// planning costs more than it saves, and on a GPU fusion would load NVRTC.
template <class Ops>
auto fused_if_large(const Tensor& x, Ops ops) {
  constexpr int64_t fewest_elements = 1 << 16;
  if (fusion::mode().has_value() || x.device() != Device::cpu || x.numel() < fewest_elements) return ops();
  const Fusion fusion;
  return ops();
}

}  // namespace flashgrad::detail
