// Formulas on the hardware's approximate exponential and reciprocal, each good to about a unit in the last place.
#pragma once

#include "../portable/formulas.h"
#include "platform.h"

namespace flashgrad::detail::cuda {

FG_DEVICE float fast_exp(float x) { return fast_exp2(x * log2_e); }
FG_DEVICE double fast_exp(double x) { return math::exp(x); }

/// Uses both of those. With the exact functions, GELU on bfloat16 would be bound by arithmetic rather than by memory.
struct FastSigmoid {
  FG_DEVICE static float sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }
};
/// Uses the hardware's tanh alone, and has an absolute error of up to 2^-12, so small values lose their digits. It is
/// only for results in bfloat16, whose rounding of the large values beside them is coarser than that.
struct TanhSigmoid {
  FG_DEVICE static float sigmoid(float x) { return 0.5F + 0.5F * fast_tanh(0.5F * x); }
};

/// A float whose `sigmoid` is FastSigmoid or TanhSigmoid.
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

template <class Apply, class Sigmoid = FastSigmoid>
FG_DEVICE float evaluate(float a, float b = 0, float c = 0) {
  if constexpr (one_of<Apply, math::formula_gelu, math::formula_gelu_backward, math::formula_silu>) {
    return Apply{}(bit_cast<FloatWith<Sigmoid>>(a), bit_cast<FloatWith<Sigmoid>>(b)).value;
  } else {
    return Apply{}(a, b, c);
  }
}

/// Evaluates a plain op's formula. Built-in and generated kernels all call this, so that they give the same bits.
template <class Apply, class T>
FG_DEVICE T evaluate_op(T a, T b = {}, T c = {}) {
  if constexpr (same_type<T, float>) {
    return evaluate<Apply>(a, b, c);
  } else {
    return Apply{}(a, b, c);
  }
}

}  // namespace flashgrad::detail::cuda
