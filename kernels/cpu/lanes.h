// One SIMD register of floats or doubles, with the operators and maths that the portable formulas use. The compiler's
// vector types give the arithmetic, and Eigen the logarithm and tanh.
#pragma once

#include <cstring>
#include <limits>

#include "../portable/math.h"

#include <Eigen/Core>

namespace flashgrad::detail::math {

inline constexpr int register_bytes = std::max<int>(16, sizeof(Eigen::internal::packet_traits<float>::type));

template <class T>
struct Lanes {
  static constexpr int count = register_bytes / sizeof(T);
  typedef T Vector __attribute__((vector_size(register_bytes)));  // NOLINT(modernize-use-using): GCC needs a typedef
  using Mask = decltype(Vector{} < Vector{});

  Vector v;

  Lanes() = default;
  FG_PORTABLE Lanes(Vector vector) : v(vector) {}
  FG_PORTABLE explicit Lanes(double value) : v(static_cast<T>(value) - Vector{}) {}

  static FG_PORTABLE Lanes broadcast(T value) { return value - Vector{}; }
  static FG_PORTABLE Lanes load(const T* from) {
    Vector result;
    std::memcpy(&result, from, sizeof result);
    return result;
  }
  /// The first `n` lanes; the others get `rest`.
  static FG_PORTABLE Lanes load(const T* from, int64_t n, T rest = 0) {
    if (n >= count) return load(from);
    T padded[count];
    for (int i = 0; i < count; ++i) padded[i] = i < n ? from[i] : rest;
    return load(padded);
  }
  FG_PORTABLE void store(T* to) const { std::memcpy(to, &v, sizeof v); }
  FG_PORTABLE void store(T* to, int64_t n) const {
    if (n >= count) return store(to);
    T all[count];
    store(all);
    for (int i = 0; i < n; ++i) to[i] = all[i];
  }

  FG_PORTABLE T sum() const {
    return Eigen::Map<const Eigen::Array<T, count, 1>>(reinterpret_cast<const T*>(&v)).sum();
  }

  friend FG_PORTABLE Lanes operator-(Lanes a) { return -a.v; }
  friend FG_PORTABLE Lanes operator+(Lanes a, Lanes b) { return a.v + b.v; }
  friend FG_PORTABLE Lanes operator-(Lanes a, Lanes b) { return a.v - b.v; }
  friend FG_PORTABLE Lanes operator*(Lanes a, Lanes b) { return a.v * b.v; }
  friend FG_PORTABLE Lanes operator/(Lanes a, Lanes b) { return a.v / b.v; }
  friend FG_PORTABLE Mask operator==(Lanes a, Lanes b) { return a.v == b.v; }
  friend FG_PORTABLE Mask operator!=(Lanes a, Lanes b) { return a.v != b.v; }
  friend FG_PORTABLE Mask operator<(Lanes a, Lanes b) { return a.v < b.v; }
  friend FG_PORTABLE Mask operator<=(Lanes a, Lanes b) { return a.v <= b.v; }
  friend FG_PORTABLE Mask operator>(Lanes a, Lanes b) { return a.v > b.v; }
  friend FG_PORTABLE Lanes select(Mask mask, Lanes chosen, Lanes otherwise) { return mask ? chosen.v : otherwise.v; }
};

// Functions that no hot loop needs, and all of float64's, go through the C library a lane at a time.
#define FG_BY_LANE(name)                                                \
  template <class T>                                                    \
  Lanes<T> name(Lanes<T> x) {                                           \
    for (int i = 0; i < Lanes<T>::count; ++i) x.v[i] = name(T{x.v[i]}); \
    return x;                                                           \
  }
FG_BY_LANE(exp)
FG_BY_LANE(expm1)
FG_BY_LANE(log)
FG_BY_LANE(log1p)
FG_BY_LANE(sqrt)
FG_BY_LANE(sin)
FG_BY_LANE(cos)
FG_BY_LANE(tanh)
FG_BY_LANE(erf)
FG_BY_LANE(floor)
FG_BY_LANE(ceil)
FG_BY_LANE(rint)
#undef FG_BY_LANE

template <class T>
Lanes<T> pow(Lanes<T> x, Lanes<T> y) {
  for (int i = 0; i < Lanes<T>::count; ++i) x.v[i] = pow(T{x.v[i]}, T{y.v[i]});
  return x;
}
template <class T>
Lanes<T> fmod(Lanes<T> x, Lanes<T> y) {
  for (int i = 0; i < Lanes<T>::count; ++i) x.v[i] = fmod(T{x.v[i]}, T{y.v[i]});
  return x;
}

using Floats = Lanes<float>;

/// For x from -86.6 to 88.72. It is inlined into the loops of attention and GELU, which Eigen's exp is too long for.
FG_PORTABLE Floats exp_in_range(Floats x) {
  // x = n ln 2 + rest, and exp(x) = 2^(n - 1) * 2 exp(rest).
  const Floats rounder(0x1.8p23 + 126);  // adding it leaves the biased exponent of 2^(n - 1) in the lowest bits
  const Floats shifted = x * Floats(1.4426950408889634) + rounder;
  const Floats n = shifted - rounder;
  const Floats rest = x - n * Floats(0.693359375) + n * Floats(2.12194440e-4);
  Floats series(2.0 / 5040);
  for (const double coefficient : {2.0 / 720, 2.0 / 120, 2.0 / 24, 2.0 / 6, 1.0, 2.0, 2.0}) {
    series = series * rest + Floats(coefficient);
  }
  return series * reinterpret_cast<Floats::Vector>(reinterpret_cast<Floats::Mask>(shifted.v) << 23);
}

/// Results that are nearly too small to be normal become exactly 0, because subnormals are slow.
FG_PORTABLE Floats exp(Floats x) {
  const auto tiny = x < Floats(-86.6);
  const Floats result = exp_in_range(select(tiny, Floats(0), x));
  return select(tiny, Floats(0), select(x > Floats(88.72), Floats(infinity<double>()), result));
}

#ifdef EIGEN_VECTORIZE
using FloatPacket = Eigen::internal::packet_traits<float>::type;

FG_PORTABLE Floats log(Floats x) { return Eigen::internal::plog<FloatPacket>(x.v); }
FG_PORTABLE Floats tanh(Floats x) { return select(x != x, x, Eigen::internal::ptanh<FloatPacket>(x.v)); }
FG_PORTABLE Floats sqrt(Floats x) {
  for (int i = 0; i < Floats::count; ++i) x.v[i] = __builtin_sqrtf(x.v[i]);
  return x;
}
#endif

}  // namespace flashgrad::detail::math

namespace flashgrad::detail::cpu {

using math::Lanes;

/// Calls `body(at, n)` for each register's worth of [0, count). `n` is a constant for all but the last, shorter one.
template <class T, class Body>
FG_PORTABLE void for_lanes(int64_t count, Body body) {
  constexpr int64_t width = Lanes<T>::count;
  int64_t at = 0;
  for (; at + width <= count; at += width) body(at, std::integral_constant<int64_t, width>{});
  if (at < count) body(at, count - at);
}

/// The sum of `term` over [0, count). `term` gets a function that loads its stretch of any row, padded with `rest`.
template <class T, class Term>
FG_PORTABLE T sum_of(int64_t count, Term term) {
  Lanes<T> total(0);
  for_lanes<T>(count, [&](int64_t at, auto n) {
    total = total + term([&](const T* row, T rest = 0) { return Lanes<T>::load(row + at, n, rest); });
  });
  return total.sum();
}

}  // namespace flashgrad::detail::cpu
