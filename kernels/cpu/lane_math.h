// The maths of the portable formulas, for a register at a time.
#pragma once

#include "lanes.h"

#include <unsupported/Eigen/SpecialFunctions>

namespace flashgrad::detail::math {

// float64's functions go through the C library a lane at a time.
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

/// sin(x + quarters * pi / 2), for |x| < 2^13. Eigen's sine forbids the compiler to inline its parts.
FG_PORTABLE Floats shifted_sine(Floats x, int quarters) {
  const Floats rounder(0x1.8p23);  // adding it leaves the nearest whole number in the lowest bits
  const Floats shifted = x * Floats(0.6366197723675814) + rounder;
  const Floats n = shifted - rounder;
  // pi / 2, split into parts with so few bits that the first multiplications are exact.
  Floats rest = x;
  for (const double part : {0x1.92p0, 0x1.fb4p-12, 0x1.444p-24, 0x1.68c234p-39}) rest = rest - n * Floats(part);
  const Floats square = rest * rest;
  Floats sine(1.0 / 362880), cosine(-1.0 / 3628800);
  for (const double term : {-1.0 / 5040, 1.0 / 120, -1.0 / 6, 1.0}) sine = sine * square + Floats(term);
  for (const double term : {1.0 / 40320, -1.0 / 720, 1.0 / 24, -0.5, 1.0}) cosine = cosine * square + Floats(term);
  const Floats::Mask quadrant = reinterpret_cast<Floats::Mask>(shifted.v) + quarters;
  const Floats value = select((quadrant & 1) != 0, cosine, sine * rest);
  return select((quadrant & 2) != 0, -value, value);
}
// No lane's result may depend on the others, or it would depend on how a kernel cuts its rows into registers.
FG_PORTABLE Floats sin(Floats x) {
  const auto is_huge = x * x > Floats(0x1p26);
  return select(is_huge, any_of(is_huge) ? sin<float>(x) : x, shifted_sine(x, 0));
}
FG_PORTABLE Floats cos(Floats x) {
  const auto is_huge = x * x > Floats(0x1p26);
  return select(is_huge, any_of(is_huge) ? cos<float>(x) : x, shifted_sine(x, 1));
}

#ifdef EIGEN_VECTORIZE
using FloatPacket = Eigen::internal::packet_traits<float>::type;

/// Eigen's log treats every subnormal as the smallest normal number, so those are scaled up first.
FG_PORTABLE Floats log(Floats x) {
  const auto tiny = x < Floats(0x1p-126);
  const Floats logarithm = Eigen::internal::plog<FloatPacket>(select(tiny, x * Floats(0x1p24), x).v);
  return logarithm - select(tiny, Floats(24 * 0.6931471805599453), Floats(0));
}
FG_PORTABLE Floats tanh(Floats x) { return select(x != x, x, Eigen::internal::ptanh<FloatPacket>(x.v)); }
FG_PORTABLE Floats sqrt(Floats x) {
  for (int i = 0; i < Floats::count; ++i) x.v[i] = __builtin_sqrtf(x.v[i]);
  return x;
}
FG_PORTABLE Floats floor(Floats x) { return Floats::of(x.array().floor()); }
FG_PORTABLE Floats ceil(Floats x) { return Floats::of(x.array().ceil()); }
FG_PORTABLE Floats rint(Floats x) { return Floats::of(x.array().rint()); }
FG_PORTABLE Floats erf(Floats x) { return select(x != x, x, Floats::of(x.array().erf())); }

/// The quotient corrects for the rounding of 1 + x (Kahan).
FG_PORTABLE Floats log1p(Floats x) {
  const Floats sum = x + Floats(1);
  const Floats corrected = log(sum) * (x / (sum - Floats(1)));
  return select(sum == Floats(1), x, select(x == Floats(infinity<double>()), x, corrected));
}

FG_PORTABLE Floats expm1(Floats x) {
  Floats series(1.0 / 40320);
  for (const double coefficient : {1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5, 1.0}) {
    series = series * x + Floats(coefficient);
  }
  return select(x * x < Floats(0.25), series * x, exp(x) - Floats(1));
}

/// The logarithm is taken in float64, so that y cannot magnify its error.
FG_PORTABLE Floats power_of_ordinary(Floats x, Floats y) {
  typedef double Doubles __attribute__((vector_size(2 * register_bytes)));  // NOLINT(modernize-use-using): for GCC
  // x = 2^exponent * near_one, which lies from the root of 1/2 to that of 2.
  const auto bits = reinterpret_cast<Floats::Mask>(x.v);
  const Floats::Mask exponent = (bits - 0x3F3504F3) >> 23;
  const auto near_one = __builtin_convertvector(reinterpret_cast<Floats::Vector>(bits - (exponent << 23)), Doubles);
  const Doubles z = (near_one - 1) / (near_one + 1), square = z * z;
  Doubles series = Doubles{} + 2.0 / 13;
  for (const double term : {2.0 / 11, 2.0 / 9, 2.0 / 7, 2.0 / 5, 2.0 / 3, 2.0}) series = series * square + term;
  const Doubles logarithm = series * z + __builtin_convertvector(exponent, Doubles) * 0.6931471805599453;
  const Doubles product = logarithm * __builtin_convertvector(y.v, Doubles);
  const Floats high = __builtin_convertvector(product, Floats::Vector);
  const Floats low = __builtin_convertvector(product - __builtin_convertvector(high.v, Doubles), Floats::Vector);
  const Floats rough = exp(high);
  return rough + rough * low;
}

/// The usual exponents need no logarithm. Returns false for any other.
FG_PORTABLE bool usual_power(Floats x, float power, Floats& result) {
  if (power == 2) return result = x * x, true;
  if (power == 3) return result = x * x * x, true;
  if (power == -1) return result = Floats(1) / x, true;
  if (power == 1) return result = x, true;
  if (power != 0.5F && power != -0.5F) return false;
  // Unlike a root, a power of -0 or of minus infinity is positive.
  const Floats root = sqrt(select(x == Floats(-infinity<double>()), -x, x) + Floats(0));
  return result = power > 0 ? root : Floats(1) / root, true;
}

inline Floats pow(Floats x, Floats y) {
  Floats result;
  if (!any_of(y != Floats::broadcast(y.v[0])) && usual_power(x, y.v[0], result)) return result;
  result = power_of_ordinary(x, y);
  const auto is_ordinary = [](Floats z) { return (z > Floats(1e-30)) & (z < Floats(1e30)); };
  const Floats::Mask ordinary = is_ordinary(x) & is_ordinary(result);
  const Floats square = y * y;
  const auto is_usual = (square == Floats(0.25)) | (square == Floats(1)) | (y == Floats(2)) | (y == Floats(3));
  if (!any_of(~ordinary | is_usual)) return result;
  for (int i = 0; i < Floats::count; ++i) {
    if (Floats usual; usual_power(x, y.v[i], usual)) {
      result.v[i] = usual.v[i];
    } else if (ordinary[i] == 0) {
      result.v[i] = pow(float{x.v[i]}, float{y.v[i]});
    }
  }
  return result;
}

/// With a whole quotient below 2^23, one fused multiply-add gives the exact remainder.
inline Floats fmod(Floats x, Floats y) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  const auto size = [](Floats z) { return select(z < Floats(0), -z, z); };
  const Floats a = size(x), b = size(y), quotient = floor(a / b);
  if (!any_of(~((quotient < Floats(0x1p23)) & (b < Floats(infinity<double>()))))) {
    const auto rest_of = [&](Floats q) -> Floats { return Eigen::internal::pmadd<FloatPacket>(-q.v, b.v, a.v); };
    const Floats first = rest_of(quotient);  // negative if the division rounded up to a whole number
    const Floats rest = select(first < Floats(0), rest_of(quotient - Floats(1)), first);
    return select(x == Floats(0), x, select(x < Floats(0), -rest, rest));
  }
#endif
  return fmod<float>(x, y);
}
#endif

}  // namespace flashgrad::detail::math
