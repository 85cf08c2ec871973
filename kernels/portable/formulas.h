// Every elementwise formula, written once for CPU vectors, CUDA threads and run-time compiled kernels.
// A row is (name, operands, expression in a, b and c of type T). Truth values are 1 and 0.
#pragma once

#include "math.h"

// clang-format off
// Formulas that also run on int64.
#define FG_EXACT_FORMULAS(X)                                             \
  X(copy,         1, a)                                                  \
  X(neg,          1, -a)                                                 \
  X(abs,          1, select(a <= T(0), T(0) - a, a))                     \
  X(sign,         1, select(a > T(0), T(1), select(a < T(0), T(-1), T(0)))) \
  X(square,       1, a * a)                                              \
  X(relu,         1, select(a < T(0), T(0), a))                          \
  X(relu_squared, 1, select(a < T(0), T(0), a * a))                      \
  X(add,          2, a + b)                                              \
  X(sub,          2, a - b)                                              \
  X(mul,          2, a * b)                                              \
  X(pow,          2, pow(a, b))                                          \
  X(floor_divide, 2, floor_divide(a, b))                                 \
  X(remainder,    2, remainder(a, b))                                    \
  X(maximum,      2, select(a != a, a, select(a > b, a, b)))             \
  X(minimum,      2, select(a != a, a, select(a < b, a, b)))             \
  X(equal,        2, select(a == b, T(1), T(0)))                         \
  X(not_equal,    2, select(a != b, T(1), T(0)))                         \
  X(less,         2, select(a < b, T(1), T(0)))                          \
  X(less_equal,   2, select(a <= b, T(1), T(0)))                         \
  X(logical_and,  2, select(a != T(0), select(b != T(0), T(1), T(0)), T(0))) \
  X(logical_or,   2, select(a != T(0), T(1), select(b != T(0), T(1), T(0)))) \
  X(multiply_add, 3, a * b + c)                                          \
  X(where,        3, select(a != T(0), b, c))

// In a `_backward` row, a is the output's gradient, and b the input or the output, whichever the op saves. Such a
// row is its formula's derivative for tensors and expressions too (expr/partials.cpp), and may be differentiated again,
// so a branch that is not taken must not overflow.
#define FG_REAL_FORMULAS(X)                                              \
  X(exp,          1, exp(a))                                             \
  X(expm1,        1, expm1(a))                                           \
  X(log,          1, log(a))                                             \
  X(log1p,        1, log1p(a))                                           \
  X(sqrt,         1, sqrt(a))                                            \
  X(rsqrt,        1, T(1) / sqrt(a))                                     \
  X(sin,          1, sin(a))                                             \
  X(cos,          1, cos(a))                                             \
  X(tanh,         1, tanh(a))                                            \
  X(erf,          1, erf(a))                                             \
  X(floor,        1, floor(a))                                           \
  X(ceil,         1, ceil(a))                                            \
  X(round,        1, rint(a))                                            \
  X(sigmoid,      1, sigmoid(a))                                         \
  X(silu,         1, a * sigmoid(a))                                     \
  X(softplus,     1, select(a > T(20), a, log1p(exp(a))))                \
  X(logsigmoid,   1, select(a < T(0), a, T(0)) - log1p(exp(select(a < T(0), a, -a)))) \
  X(gelu,         1, a * gelu_gate(a))                                   \
  X(gelu_exact,   1, a * normal_cdf(a))                                  \
  X(div,          2, a / b)                                              \
  X(leaky_relu,   2, select(a > T(0), a, a * b))                         \
  X(elu,          2, select(a > T(0), a, b * expm1(a)))                  \
  X(dropout,      3, select(b != T(0), a * c, T(0)))                     \
  X(square_backward,       2, T(2) * a * b)                              \
  X(relu_backward,         2, select(b <= T(0), T(0), a))                \
  X(tanh_backward,         2, a * (T(1) - b * b))                        \
  X(sigmoid_backward,      2, a * (b * (T(1) - b)))                      \
  X(silu_backward,         2, a * silu_slope(b))                         \
  X(softplus_backward,     2, a * sigmoid(b))                            \
  X(logsigmoid_backward,   2, a * sigmoid(-b))                           \
  X(leaky_relu_backward,   3, select(b > T(0), a, a * c))                \
  X(elu_backward,          3, select(b > T(0), a, a * c * exp(select(b > T(0), T(0), b)))) \
  X(gelu_backward,         2, a * gelu_slope(b))                         \
  X(gelu_exact_backward,   2, a * (normal_cdf(b) + b * normal_density(b))) \
  X(relu_squared_backward, 2, select(b <= T(0), T(0), T(2) * a * b))     \
  X(lerp,         3, select(c < T(0.5), a + c * (b - a), b - (T(1) - c) * (b - a)))
// clang-format on

#define FG_FORMULAS(X) FG_EXACT_FORMULAS(X) FG_REAL_FORMULAS(X)

namespace flashgrad::detail {

enum class Formula : unsigned char {
#define FG_ROW(name, operands, expression) name,
  FG_FORMULAS(FG_ROW)
#undef FG_ROW
};

/// How a reduction joins its elements. `sum_of_squares` has a floating result, and is taken in at least that result's
/// wide dtype.
enum class Combine : unsigned char { sum, max, min, sum_of_squares };

// `math::formula_add{}(a, b)` evaluates a row.
namespace math {
#define FG_ROW(name, count, expression)                                                         \
  struct formula_##name {                                                                       \
    static constexpr Formula row = Formula::name;                                               \
    static constexpr int operands = count;                                                      \
    template <class T>                                                                          \
    FG_PORTABLE T operator()(T a, [[maybe_unused]] T b = {}, [[maybe_unused]] T c = {}) const { \
      return expression;                                                                        \
    }                                                                                           \
  };
FG_FORMULAS(FG_ROW)
#undef FG_ROW
}  // namespace math

/// Calls `visit` with the formula's function object. When T is int64_t, only exact formulas are visited.
template <class T, class Visit>
FG_PORTABLE void with_formula(Formula formula, Visit visit) {
#define FG_ROW(name, count, expression) \
  case Formula::name:                   \
    return visit(math::formula_##name{});
  switch (formula) {
    FG_EXACT_FORMULAS(FG_ROW)
    default:
      break;
  }
  if constexpr (!same_type<T, int64_t>) {
    switch (formula) {
      FG_REAL_FORMULAS(FG_ROW)
      default:
        break;
    }
  }
#undef FG_ROW
}

#ifndef __CUDACC_RTC__
#define FG_ROW(name, count, expression) #name,
inline constexpr const char* formula_names[] = {FG_FORMULAS(FG_ROW)};
#undef FG_ROW
#define FG_ROW(name, count, expression) count,
inline constexpr int operand_counts[] = {FG_FORMULAS(FG_ROW)};
#undef FG_ROW

constexpr const char* formula_name(Formula formula) { return formula_names[static_cast<int>(formula)]; }
constexpr int operand_count(Formula formula) { return operand_counts[static_cast<int>(formula)]; }
constexpr bool gives_truth(Formula formula) { return formula >= Formula::equal && formula <= Formula::logical_or; }
constexpr bool is_exact(Formula formula) { return formula <= Formula::where; }
#endif

}  // namespace flashgrad::detail
