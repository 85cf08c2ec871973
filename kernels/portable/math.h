// The maths that formulas are written in. cpu/lanes.h overloads the same names for vectors.
#pragma once

#include "scalar.h"

#ifdef __CUDACC__
#define FG_LIBM(name) ::name
#else
#define FG_LIBM(name) __builtin_##name
#endif

namespace flashgrad::detail::math {

#define FG_LIBM_FUNCTION(name)                                    \
  FG_PORTABLE float name(float x) { return FG_LIBM(name##f)(x); } \
  FG_PORTABLE double name(double x) { return FG_LIBM(name)(x); }
FG_LIBM_FUNCTION(exp)
FG_LIBM_FUNCTION(expm1)
FG_LIBM_FUNCTION(log)
FG_LIBM_FUNCTION(log1p)
FG_LIBM_FUNCTION(sqrt)
FG_LIBM_FUNCTION(sin)
FG_LIBM_FUNCTION(cos)
FG_LIBM_FUNCTION(tanh)
FG_LIBM_FUNCTION(erf)
FG_LIBM_FUNCTION(floor)
FG_LIBM_FUNCTION(ceil)
FG_LIBM_FUNCTION(rint)
#undef FG_LIBM_FUNCTION

FG_PORTABLE float pow(float x, float y) { return FG_LIBM(powf)(x, y); }
FG_PORTABLE double pow(double x, double y) { return FG_LIBM(pow)(x, y); }
FG_PORTABLE float fmod(float x, float y) { return FG_LIBM(fmodf)(x, y); }
FG_PORTABLE double fmod(double x, double y) { return FG_LIBM(fmod)(x, y); }

template <class T>
FG_PORTABLE T infinity() {
  return static_cast<T>(bit_cast<float>(0x7F800000U));
}

template <class T>
FG_PORTABLE T select(bool condition, T chosen, T otherwise) {
  return condition ? chosen : otherwise;
}

template <class T>
FG_PORTABLE T sigmoid(T x) {
  return T(1) / (T(1) + exp(-x));
}

template <class T>
FG_PORTABLE T silu_slope(T x) {
  const T gate = sigmoid(x);
  return gate * (T(1) + x * (T(1) - gate));
}

// Division rounds down and the remainder takes the divisor's sign, as in Python. An integer divisor of 0 gives 0,
// because a kernel can neither trap nor throw.
FG_PORTABLE int64_t remainder(int64_t a, int64_t b) {
  const int64_t rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
FG_PORTABLE int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
  return a / b - static_cast<int64_t>(a % b != 0 && (a < 0) != (b < 0));
}
template <class T>
FG_PORTABLE T remainder(T a, T b) {
  const T rest = fmod(a, b);
  return select(rest * select(b < T(0), T(-1), T(1)) < T(0), rest + b, rest);
}
template <class T>
FG_PORTABLE T floor_divide(T a, T b) {
  const T rest = fmod(a, b);
  const T borrow = select(rest * select(b < T(0), T(-1), T(1)) < T(0), T(1), T(0));
  return select(b == T(0), a / b, rint((a - rest) / b) - borrow);
}

FG_PORTABLE int64_t pow(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  auto square = static_cast<uint64_t>(base);
  for (auto rest = static_cast<uint64_t>(exponent); rest != 0; rest >>= 1, square *= square) {
    if ((rest & 1U) != 0) result *= square;
  }
  return static_cast<int64_t>(result);
}

// GELU's tanh form is x * sigmoid(u), since (1 + tanh(u / 2)) / 2 = sigmoid(u).
inline constexpr double gelu_linear = 1.5957691216057308;  // 2 sqrt(2 / pi)
inline constexpr double gelu_cubic = 0.044715 * gelu_linear;

template <class T>
FG_PORTABLE T gelu_gate(T x) {
  return sigmoid(x * (T(gelu_linear) + T(gelu_cubic) * x * x));
}
template <class T>
FG_PORTABLE T gelu_slope(T x) {
  const T gate = gelu_gate(x);
  return gate + x * gate * (T(1) - gate) * (T(gelu_linear) + T(3 * gelu_cubic) * x * x);
}

template <class T>
FG_PORTABLE T normal_cdf(T x) {
  return T(0.5) * (T(1) + erf(x * T(0.7071067811865476)));
}
template <class T>
FG_PORTABLE T normal_density(T x) {
  return T(0.3989422804014327) * exp(T(-0.5) * x * x);
}

}  // namespace flashgrad::detail::math
