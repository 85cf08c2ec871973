// Symbolic scalars, for attention variants and `fuse`. A lambda on them runs once per call, on the host, and builds an
// expression that flashgrad differentiates and puts inside a kernel. Inside a CapturedStep the lambda does not run
// again, so keep a value that changes in a tensor.
//
// An expression may nest 500 operations and capture 128 numbers. A tensor counts as 2 of them, and up to 3 more for
// each dimension. Gradients at kinks are those of the tensor ops. A NaN in the branch that `where` does not take, or at
// a masked position, reaches neither the output nor a gradient.
#pragma once

#include "operand.h"

namespace flashgrad {

namespace detail {
struct ExprNode;
}

/// An integer or a float. Integers are exact in 64 bits until they meet a float or a floating function, and true and
/// false are 1 and 0. Floats are float32, or float64 for float64 inputs. The value is not known on the host, so use
/// `where` instead of `if` and `?:`.
class Expr {
 public:
  /// The number becomes a kernel argument, so changing it compiles nothing.
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  Expr(T value) : Expr(Number(value)) {}
  explicit Expr(Number value);

  // For the library's own use.
  explicit Expr(std::shared_ptr<const detail::ExprNode> node) : node_(std::move(node)) {}
  const detail::ExprNode& node() const;

 private:
  std::shared_ptr<const detail::ExprNode> node_;
};

namespace detail {
/// An expression's input, which is given a meaning later.
Expr placeholder();
}  // namespace detail

/// table[index], with one integer for each dimension. The table may have any dtype and strides, must be on the inputs'
/// device, and is read in place. It receives its gradient if it requires one.
///
/// An index out of range throws: at once on the CPU, and at the next synchronisation on a GPU. In attention, masked
/// positions are not checked, and an index that is provably in range, such as `p.key` or a `clamp`, costs nothing. Any
/// other is checked in a separate pass, which takes quadratic time if it uses both the query and the key. An index that
/// depends on the score must be clamped.
Expr at(const Tensor& table, const std::vector<Expr>& index);
template <class... Index, class = std::enable_if_t<(std::is_convertible_v<Index, Expr> && ...)>>
Expr at(const Tensor& table, const Index&... index) {
  return at(table, std::vector<Expr>{Expr(index)...});
}

Expr operator-(const Expr& x);
Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator*(const Expr& a, const Expr& b);
/// True division, as for tensors: integers give a float.
Expr operator/(const Expr& a, const Expr& b);
/// Rounds down, and the remainder takes the divisor's sign. An integer divisor of 0 gives 0.
Expr floor_divide(const Expr& a, const Expr& b);
Expr operator%(const Expr& a, const Expr& b);

Expr operator==(const Expr& a, const Expr& b);
Expr operator!=(const Expr& a, const Expr& b);
Expr operator<(const Expr& a, const Expr& b);
Expr operator<=(const Expr& a, const Expr& b);
inline Expr operator>(const Expr& a, const Expr& b) { return b < a; }
inline Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }
Expr operator!(const Expr& x);
/// These three short-circuit as in C++, so an operand that is skipped may hold an index out of range.
Expr operator&&(const Expr& a, const Expr& b);
Expr operator||(const Expr& a, const Expr& b);
Expr where(const Expr& condition, const Expr& chosen, const Expr& otherwise);

Expr maximum(const Expr& a, const Expr& b);
Expr minimum(const Expr& a, const Expr& b);
Expr clamp(const Expr& x, const Expr& min, const Expr& max);
/// An integer to a negative integer power is an error, so write `pow(distance, -1.0)`.
Expr pow(const Expr& base, const Expr& exponent);
/// Drops the fraction, so that a float can serve as an index.
Expr to_integer(const Expr& x);

// Each means what it does for a tensor.
Expr abs(const Expr& x);
Expr sign(const Expr& x);
Expr square(const Expr& x);
Expr sqrt(const Expr& x);
Expr rsqrt(const Expr& x);
Expr exp(const Expr& x);
Expr expm1(const Expr& x);
Expr log(const Expr& x);
Expr log1p(const Expr& x);
Expr sin(const Expr& x);
Expr cos(const Expr& x);
Expr tanh(const Expr& x);
Expr erf(const Expr& x);
Expr floor(const Expr& x);
Expr ceil(const Expr& x);
Expr round(const Expr& x);
Expr relu(const Expr& x);
Expr sigmoid(const Expr& x);
Expr logsigmoid(const Expr& x);
Expr silu(const Expr& x);
Expr softplus(const Expr& x);
Expr gelu(const Expr& x);
Expr gelu_exact(const Expr& x);

}  // namespace flashgrad
