#pragma once

#include "expr.h"

namespace flashgrad {

namespace detail {
/// `result` at each element, where placeholders[i] stands for inputs[i].
Tensor run_fused(const char* op, const Expr& result, const std::vector<Expr>& placeholders, const Tensors& inputs);
}  // namespace detail

/// Turns an elementwise function of up to eight Exprs into an op on as many tensors, with one kernel for forward and
/// one for backward:
///
///     const auto swiglu = fuse([](Expr gate, Expr up) { return silu(gate) * up; });
///     Tensor y = swiglu(a, b);
///
/// The tensors broadcast and may be strided. A float result has their promoted floating dtype, an integer one is int64,
/// and a comparison is bool. Backward saves only the inputs and recomputes the rest. There are no higher-order
/// gradients.
template <class Function>
auto fuse(Function function) {
  return [function = std::move(function)](const auto& first, const auto&... rest) -> Tensor {
    const auto call = [&](const auto&... placeholders) {
      return detail::run_fused("fuse", function(placeholders...), {placeholders...}, {first, rest...});
    };
    return call(detail::placeholder(), (static_cast<void>(rest), detail::placeholder())...);
  };
}

}  // namespace flashgrad
