// Symbolic scalars. A lambda that is written on them runs once, and leaves an expression that flashgrad differentiates
// and puts inside a kernel.
#pragma once

#include "operand.h"

namespace flashgrad {

namespace detail {
struct ExprNode;
}

/// An integer or a real. Integers stay exact until they meet a real or a real function; truth values are 1 and 0. Its
/// value is not known on the host, so choose with `where` instead of `if`.
class Expr {
 public:
  /// The number becomes an argument of the kernel, so another value needs no other kernel.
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

/// table[index], with one integer for each dimension. The table receives its gradient if it requires one. An index out
/// of range throws: at once on the CPU, and at the next synchronisation on a GPU.
Expr at(const Tensor& table, const std::vector<Expr>& index);
template <class... Index, class = std::enable_if_t<(std::is_convertible_v<Index, Expr> && ...)>>
Expr at(const Tensor& table, const Index&... index) {
  return at(table, std::vector<Expr>{Expr(index)...});
}

Expr operator-(const Expr& x);
Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator*(const Expr& a, const Expr& b);
/// True division, as for tensors: integers give a real.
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
/// As in C++, an operand that these three pass over may hold an index out of range.
Expr operator&&(const Expr& a, const Expr& b);
Expr operator||(const Expr& a, const Expr& b);
Expr where(const Expr& condition, const Expr& chosen, const Expr& otherwise);

Expr maximum(const Expr& a, const Expr& b);
Expr minimum(const Expr& a, const Expr& b);
Expr clamp(const Expr& x, const Expr& min, const Expr& max);
Expr pow(const Expr& base, const Expr& exponent);
/// Drops the fraction, so that a real can serve as an index.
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
