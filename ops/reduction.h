#pragma once

#include "operand.h"

namespace flashgrad {

/// Integers and bools are summed in int64.
Tensor sum(const Tensor& x, const Dims& dims = {}, KeepDim keepdim = false);
Tensor mean(const Tensor& x, const Dims& dims = {}, KeepDim keepdim = false);

struct VarianceOptions {
  double correction = 1;  ///< the divisor is the count minus this
  bool keepdim = false;
};
Tensor var(const Tensor& x, const Dims& dims = {}, const VarianceOptions& options = {});
/// PyTorch's `std`.
Tensor stddev(const Tensor& x, const Dims& dims = {}, const VarianceOptions& options = {});
// These are templates so that the two above win where both fit, as with {0, 1}.
template <class = void>
Tensor var(const Tensor& x, const VarianceOptions& options) {
  return var(x, Dims(), options);
}
template <class = void>
Tensor stddev(const Tensor& x, const VarianceOptions& options) {
  return stddev(x, Dims(), options);
}
/// The Euclidean norm. The second argument is the dimensions, not PyTorch's order: for that, use `vector_norm`.
Tensor norm(const Tensor& x, const Dims& dims = {}, KeepDim keepdim = false);

/// Tied elements share the gradient.
Tensor amax(const Tensor& x, const Dims& dims = {}, KeepDim keepdim = false);
Tensor amin(const Tensor& x, const Dims& dims = {}, KeepDim keepdim = false);
inline Tensor max(const Tensor& x) { return amax(x); }
inline Tensor min(const Tensor& x) { return amin(x); }
/// The first of tied elements gets the index and the gradient.
ValuesAndIndices max(const Tensor& x, Dim dim, KeepDim keepdim = false);
ValuesAndIndices min(const Tensor& x, Dim dim, KeepDim keepdim = false);
/// With no `dim`, the index in the flattened tensor.
Tensor argmax(const Tensor& x, std::optional<Dim> dim = {}, KeepDim keepdim = false);
Tensor argmin(const Tensor& x, std::optional<Dim> dim = {}, KeepDim keepdim = false);
Tensor any(const Tensor& x, const Dims& dims = {}, KeepDim keepdim = false);
Tensor all(const Tensor& x, const Dims& dims = {}, KeepDim keepdim = false);

Tensor cumsum(const Tensor& x, Dim dim);
Tensor cumprod(const Tensor& x, Dim dim);
Tensor logsumexp(const Tensor& x, const Dims& dims = {}, KeepDim keepdim = false);
Tensor softmax(const Tensor& x, Dim dim = -1);
Tensor log_softmax(const Tensor& x, Dim dim = -1);

/// Whether the shapes agree and |a - b| <= atol + rtol |b| everywhere.
bool allclose(const Tensor& a, const Tensor& b, double rtol = 1e-5, double atol = 1e-8);

}  // namespace flashgrad
