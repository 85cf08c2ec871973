// Norms of any order, and scaling to a norm of 1.
#include <cmath>

#include "../autograd/engine.h"
#include "arithmetic.h"
#include "creation.h"
#include "large_fusion.h"
#include "normalization.h"
#include "reduction.h"
#include "support.h"
#include "unary.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

/// The norms of `x`, which is detached and in at least float32. The reduced dimensions are kept.
Tensor norm_values(const Tensor& x, double ord, const Dims& dims) {
  if (ord == 0) return sum_as(x != 0, dims, x.dtype(), true);
  if (ord == 1 || x.numel() == 0) return sum(abs(x), dims, true);
  if (ord == 2 && x.dtype() == float32) return norm(x, dims, true);  // it squares in float64
  if (std::abs(ord) < 1) return pow(sum(pow(abs(x), ord), dims, true), 1 / ord);

  Tensor leading = ord > 0 ? amax(abs(x), dims, true) : amin(abs(x), dims, true);
  if (std::isinf(ord)) return leading;
  // After dividing by the dominant element, no power is above 1, and their sum is at least 1.
  const Tensor unit = where(leading > 0 && isfinite(leading), leading, 1);
  return unit * pow(sum(pow(abs(x) / unit, ord), dims, true), 1 / ord);
}

/// Where the norm has no derivative, this is the subgradient that PyTorch takes: 0 at 0, and equal shares in a tie.
Tensor norm_gradient(const Tensor& grad, const Tensor& x, const Tensor& norms, double ord, const Dims& dims) {
  if (ord == 0) return zeros_like(x);
  if (ord == 1) return sign(x) * grad;
  if (std::isinf(ord)) {
    const Tensor leads = to(abs(detach(x)) == norms || isnan(x), x.dtype());
    return sign(x) * leads * (grad / sum(leads, dims, true));
  }
  const Tensor vanishes = norms == 0;
  const Tensor divisor = where(vanishes, 1, norms), factor = where(vanishes, 0, grad);
  if (ord == 2) return x / divisor * factor;
  // Only a negative order gives a norm of 0 to elements that are not 0.
  const Tensor ratio = where(ord < 0 ? x == 0 || vanishes : x == 0, 1, abs(x) / divisor);
  return sign(x) * pow(ratio, ord - 1) * factor;
}

/// In at least float32, with the reduced dimensions kept.
Tensor wide_norms(const char* op, const Tensor& x, double ord, const Dims& dims) {
  check_floating(op, x);
  check(!std::isnan(ord), "{}: the order cannot be NaN", op);
  const auto chosen = chosen_dims(op, dims, x.dim());
  for (int d = 0; d < x.dim(); ++d) {
    check(!chosen[d] || x.size(d) > 0 || (ord >= 0 && std::isfinite(ord)),
          "{}: a norm of order {} needs an element, and dimension {} of {} has none", op, ord, d, x.shape());
  }
  const Tensor values = to(x, wide(x.dtype()));
  const Tensor norms = fused_if_large(x, [&] { return norm_values(alias(values), ord, dims); });
  return record_plain(op, norms, {values}, {values, norms}, [ord, dims](const Backward& pass) {
    const auto gradient = [&] { return norm_gradient(pass.grad(), pass.saved(0), pass.saved(1), ord, dims); };
    return Tensors{fused_if_large(pass.saved(0), gradient)};
  });
}

}  // namespace

Tensor vector_norm(const Tensor& x, double ord, const Dims& dims, KeepDim keepdim) {
  FG_OP;
  const Tensor norms = wide_norms("vector_norm", x, ord, dims);
  return to(keepdim ? norms : dims.list.empty() ? reshape(norms, {}) : squeeze(norms, dims), sum_dtype(x));
}

Tensor normalize(const Tensor& x, const NormalizeOptions& options) {
  FG_OP;
  check(options.eps >= 0, "normalize: eps cannot be negative: {}", options.eps);
  const Tensor norms = wide_norms("normalize", x, options.p, options.dim);
  return to(to(x, norms.dtype()) / clamp(norms, options.eps), x.dtype());
}

}  // namespace flashgrad
