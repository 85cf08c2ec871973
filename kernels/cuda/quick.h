// Formulas on the hardware's approximate exponential and reciprocal, each good to about a unit in the last place.
#pragma once

#include "../portable/formulas.h"
#include "platform.h"

namespace flashgrad::detail::cuda {

FG_DEVICE float quick_exp(float x) { return fast_exp2(x * log2_e); }
FG_DEVICE double quick_exp(double x) { return math::exp(x); }

/// Takes those two. With the exact ones, GELU on bfloat16 would be bound by arithmetic rather than by memory.
struct Quick {
  FG_DEVICE static float sigmoid(float x) { return fast_reciprocal(1 + quick_exp(-x)); }
};
/// Takes one such instruction, and has an absolute error of up to 2^-12, so small values lose their digits. It is only
/// for results in bfloat16, which rounds the large values beside them by more.
struct Rough {
  FG_DEVICE static float sigmoid(float x) { return 0.5F + 0.5F * fast_tanh(0.5F * x); }
};

/// A float with the sigmoid of one of those.
template <class Sigmoid>
struct FloatWith {
  using Self = FloatWith;
  float value;

  FloatWith() = default;
  FG_PORTABLE explicit FloatWith(double x) : value(static_cast<float>(x)) {}
  friend FG_PORTABLE Self operator+(Self a, Self b) { return bit_cast<Self>(a.value + b.value); }
  friend FG_PORTABLE Self operator-(Self a, Self b) { return bit_cast<Self>(a.value - b.value); }
  friend FG_PORTABLE Self operator*(Self a, Self b) { return bit_cast<Self>(a.value * b.value); }
  friend FG_DEVICE Self sigmoid(Self x) { return bit_cast<Self>(Sigmoid::sigmoid(x.value)); }
};

template <class Apply, class Sigmoid = Quick>
FG_DEVICE float evaluate(float a, float b = 0, float c = 0) {
  if constexpr (one_of<Apply, math::formula_gelu, math::formula_gelu_backward, math::formula_silu>) {
    return Apply{}(bit_cast<FloatWith<Sigmoid>>(a), bit_cast<FloatWith<Sigmoid>>(b)).value;
  } else {
    return Apply{}(a, b, c);
  }
}

/// A plain op's formula, alone or in a generated kernel, whatever its operands' layout.
template <class Apply, class T>
FG_DEVICE T evaluate_op(T a, T b = {}, T c = {}) {
  if constexpr (same_type<T, float>) {
    return evaluate<Apply>(a, b, c);
  } else {
    return Apply{}(a, b, c);
  }
}

}  // namespace flashgrad::detail::cuda
