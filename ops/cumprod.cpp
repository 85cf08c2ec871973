// Cumulative products. Their gradient is a linear recurrence with no division, so it is right at zeros too.
#include "arithmetic.h"
#include "joining.h"
#include "reduction.h"
#include "support.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

/// The scan that ScanArgs describes. `terms` may be undefined.
Tensor scan_with_factors(const Tensor& terms, const Tensor& factors, int dim, bool reverse) {
  const Tensor in = dense(terms), links = dense(factors);
  Tensor out = allocate_like(factors);
  const Shape shape = around(out.shape(), dim, dim + 1);
  backend(out.device()).scan({view_as(out, shape), view_as(in, shape), reverse, view_as(links, shape)});
  return out;
}

/// `x` shifted forward by one along `dim`, with `first` in the gap.
Tensor predecessors(const Tensor& x, int dim, Number first) {
  if (x.numel() == 0) return x;
  std::vector<int64_t> amounts(size_t{2} * (x.dim() - dim - 1), 0);
  amounts.insert(amounts.end(), {1, -1});
  return pad(x, amounts, first);
}

/// y[i] = terms[i] + factors[i] y[i - 1], or in reverse, y[i] = terms[i] + factors[i + 1] y[i + 1]. Each direction is
/// the other's gradient.
Tensor recurrence(const Tensor& terms, const Tensor& factors, int dim, bool reverse) {
  const Tensor out = scan_with_factors(terms, factors, dim, reverse);
  return record_plain("cumprod", out, {terms, factors}, {factors, out}, [=](const Backward& pass) {
    const Tensor &y = pass.saved(1), dterms = recurrence(pass.grad(), pass.saved(0), dim, !reverse);
    return Tensors{dterms, reverse ? y * predecessors(dterms, dim, 0) : dterms * predecessors(y, dim, 0)};
  });
}

}  // namespace

Tensor cumprod(const Tensor& x, Dim dim) {
  FG_OP;
  const int at = wrap_dim("cumprod", dim, x.dim());
  if (x.dim() == 0) return squeeze(cumprod(unsqueeze(x, 0), 0), 0);
  const Tensor factors = to(x, wide(x.dtype())), out = scan_with_factors({}, factors, at, false);
  const auto backward = [at](const Backward& pass) {
    const Tensor before = predecessors(pass.saved(1), at, 1), after = recurrence(pass.grad(), pass.saved(0), at, true);
    // What follows a zero has no gradient, even if its own product overflows. Higher orders need that product.
    return Tensors{before * (grad_enabled() ? after : masked_fill(after, before == 0, 0))};
  };
  return to(record_plain("cumprod", out, {factors}, {factors, out}, backward), sum_dtype(x));
}

}  // namespace flashgrad
