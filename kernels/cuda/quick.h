// Formulas on the hardware's approximate exponential and reciprocal, each good to about a unit in the last place.
#pragma once

#include "../portable/formulas.h"
#include "platform.h"

namespace flashgrad::detail::cuda {

FG_DEVICE float quick_exp(float x) { return fast_exp2(x * log2_e); }
FG_DEVICE double quick_exp(double x) { return math::exp(x); }

/// A float whose sigmoid takes those two. With the exact ones, GELU on bfloat16 would be bound by arithmetic rather
/// than by memory.
struct Quick {
  float value;

  Quick() = default;
  FG_PORTABLE explicit Quick(double x) : value(static_cast<float>(x)) {}
  friend FG_PORTABLE Quick operator+(Quick a, Quick b) { return bit_cast<Quick>(a.value + b.value); }
  friend FG_PORTABLE Quick operator-(Quick a, Quick b) { return bit_cast<Quick>(a.value - b.value); }
  friend FG_PORTABLE Quick operator*(Quick a, Quick b) { return bit_cast<Quick>(a.value * b.value); }
  friend FG_DEVICE Quick sigmoid(Quick x) { return bit_cast<Quick>(fast_reciprocal(1 + quick_exp(-x.value))); }
};

template <class Apply>
FG_DEVICE float evaluate(float a, float b = 0, float c = 0) {
  if constexpr (one_of<Apply, math::formula_gelu, math::formula_gelu_backward, math::formula_silu>) {
    return Apply{}(bit_cast<Quick>(a), bit_cast<Quick>(b)).value;
  } else {
    return Apply{}(a, b, c);
  }
}

}  // namespace flashgrad::detail::cuda
