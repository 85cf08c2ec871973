#pragma once

#include "operand.h"

namespace flashgrad {

/// Integers and bools are summed in int64.
Tensor sum(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor mean(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

struct VarianceOptions {
  double correction = 1;  ///< taken from the count before dividing
  bool keepdim = false;
};
Tensor var(const Tensor& x, const Dims& dims = {}, const VarianceOptions& options = {});
/// PyTorch's `std`.
Tensor stddev(const Tensor& x, const Dims& dims = {}, const VarianceOptions& options = {});
/// The Euclidean norm.
Tensor norm(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

/// Tied elements share the gradient.
Tensor amax(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor amin(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
inline Tensor max(const Tensor& x) { return amax(x); }
inline Tensor min(const Tensor& x) { return amin(x); }
/// The first of tied elements gets the index and the gradient.
ValuesAndIndices max(const Tensor& x, int dim, bool keepdim = false);
ValuesAndIndices min(const Tensor& x, int dim, bool keepdim = false);
/// With no `dim`, the index in the flattened tensor.
Tensor argmax(const Tensor& x, std::optional<int> dim = {}, bool keepdim = false);
Tensor argmin(const Tensor& x, std::optional<int> dim = {}, bool keepdim = false);
Tensor any(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor all(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

Tensor cumsum(const Tensor& x, int dim);
Tensor logsumexp(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor softmax(const Tensor& x, int dim = -1);
Tensor log_softmax(const Tensor& x, int dim = -1);

/// Whether the shapes agree and |a - b| <= atol + rtol |b| everywhere.
bool allclose(const Tensor& a, const Tensor& b, double rtol = 1e-5, double atol = 1e-8);

}  // namespace flashgrad
