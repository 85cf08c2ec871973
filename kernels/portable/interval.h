// Interval arithmetic: from bounds on an expression's inputs, bounds on its result. It tells which tiles a mask
// empties, and proves indices in range. Bounds may be loose, but never exclude a value that a kernel could compute.
#pragma once

#include "program.h"

namespace flashgrad::detail {

/// An interval of floats is either finite or `anything()`, which includes NaN.
struct Interval {
  double low, high;

  FG_PORTABLE bool within(double least, double most) const { return low >= least && high <= most; }
  FG_PORTABLE bool finite() const { return within(-1e300, 1e300); }
  FG_PORTABLE bool always() const { return low > 0 || high < 0; }
  FG_PORTABLE bool never() const { return low == 0 && high == 0; }
};

namespace interval {

FG_PORTABLE Interval anything() { return {-math::infinity<double>(), math::infinity<double>()}; }
FG_PORTABLE double least(double a, double b) { return math::formula_minimum{}(a, b); }
FG_PORTABLE double most(double a, double b) { return math::formula_maximum{}(a, b); }
FG_PORTABLE Interval hull(Interval a, Interval b) { return {least(a.low, b.low), most(a.high, b.high)}; }
FG_PORTABLE Interval truth(bool always, bool never) { return {always ? 1.0 : 0.0, never ? 0.0 : 1.0}; }

/// Gives up on NaN, on integers that a double might round, and on floats that might overflow a float.
FG_PORTABLE Interval checked(Interval x, bool integer) {
  const double limit = integer ? 0x1p50 : 1e37;
  return x.within(-limit, limit) ? x : anything();
}

/// Widens the interval to cover float32 rounding, fused multiply-adds and underflow.
FG_PORTABLE Interval rounded(Interval x, bool integer) {
  if (integer) return checked(x, true);
  const double below = 1e-5 * most(x.low, -x.low) + 1e-30;
  const double above = 1e-5 * most(x.high, -x.high) + 1e-30;
  return checked({x.low - below, x.high + above}, false);
}

template <class T>
FG_PORTABLE Interval point(T x) {
  return checked({static_cast<double>(x), static_cast<double>(x)}, !one_of<T, float, double>);
}

/// For a function that is monotonic in each operand, whose extremes therefore lie at corners.
template <class F>
FG_PORTABLE Interval corners(F f, Interval a, Interval b) {
  const double w = f(a.low, b.low), x = f(a.low, b.high), y = f(a.high, b.low), z = f(a.high, b.high);
  return {least(least(w, x), least(y, z)), most(most(w, x), most(y, z))};
}

FG_PORTABLE Interval quotient(Interval a, Interval b) {
  if (!b.always() || !a.finite() || !b.finite()) return anything();
  const Interval exact = corners(math::formula_div{}, a, b);
  return {math::floor(exact.low), math::floor(exact.high)};
}

FG_PORTABLE Interval remainder(Interval a, Interval b) {
  if (b.low <= 0) return anything();
  const Interval times = quotient(a, b);
  if (b.low != b.high || times.low != times.high) return {0, b.high - 1};
  return {a.low - times.low * b.low, a.high - times.low * b.low};
}

/// Bounds on formula `f` of integers or of floats.
template <class F>
FG_PORTABLE Interval apply(F f, bool integer, Interval a, Interval b = {}, [[maybe_unused]] Interval c = {}) {
  using namespace math;
  const bool apart = a.high < b.low || b.high < a.low;
  const bool equal = a.low == b.high && a.high == b.low;
  if (one_of<F, formula_equal>) return truth(equal, apart);
  if (one_of<F, formula_not_equal>) return truth(apart, equal);
  if (one_of<F, formula_less>) return truth(a.high < b.low, a.low >= b.high);
  if (one_of<F, formula_less_equal>) return truth(a.high <= b.low, a.low > b.high);
  if (one_of<F, formula_logical_and>) return truth(a.always() && b.always(), a.never() || b.never());
  if (one_of<F, formula_logical_or>) return truth(a.always() || b.always(), a.never() && b.never());
  if (one_of<F, formula_where>) return a.always() ? b : a.never() ? c : hull(b, c);

  // Clamping bounds even an unknown integer, since it cannot be NaN.
  const bool finite = a.finite() && b.finite();
  if (one_of<F, formula_maximum, formula_minimum> && (integer || finite)) return corners(f, a, b);
  if (one_of<F, formula_remainder> && integer) return interval::remainder(a, b);
  if (!finite) return anything();

  if (one_of<F, formula_floor_divide> && integer) return quotient(a, b);
  if (one_of<F, formula_abs>) return {most(most(a.low, -a.high), 0), most(-a.low, a.high)};
  if (one_of<F, formula_sin, formula_cos>) return rounded({-1, 1}, false);
  if (one_of<F, formula_neg, formula_sign, formula_relu, formula_floor, formula_ceil, formula_round>) {
    return corners(f, a, b);
  }
  const bool monotonic =
      one_of<F, formula_add, formula_sub, formula_mul, formula_exp, formula_expm1, formula_log, formula_log1p,
             formula_sqrt, formula_rsqrt, formula_tanh, formula_erf, formula_sigmoid, formula_softplus> ||
      (one_of<F, formula_div> && b.always());
  return monotonic ? rounded(corners(f, a, b), integer) : anything();
}

FG_PORTABLE Interval convert(Interval x, bool to_integer) {
  if (!to_integer) return x.within(-0x1p24, 0x1p24) ? x : rounded(x, false);
  return checked({static_cast<double>(change_type<int64_t>(x.low)), static_cast<double>(change_type<int64_t>(x.high))},
                 true);
}

/// Bounds on the elements at these offsets, read as T. Scanning a short range costs far less than a tile does, and
/// decides masks on sorted ids.
template <class T, class Stored>
FG_PORTABLE Interval read(const Stored* values, Interval offsets) {
  if (!(offsets.high - offsets.low < 256)) return anything();
  const Stored* run = values + static_cast<int64_t>(offsets.low);
  const auto last = static_cast<int>(offsets.high - offsets.low);
  T low = change_type<T>(run[0]);
  T high = low;
  for (int i = 1; i <= last; ++i) {
    low = math::formula_minimum{}(low, change_type<T>(run[i]));
    high = math::formula_maximum{}(high, change_type<T>(run[i]));
  }
  return hull(point(low), point(high));
}

}  // namespace interval

FG_PORTABLE Coverage coverage_of(Interval mask) {
  return mask.never() ? Coverage::empty : mask.always() ? Coverage::full : Coverage::partial;
}

}  // namespace flashgrad::detail
