#include "reduction.h"

#include <utility>

#include "arithmetic.h"
#include "creation.h"
#include "indexing.h"
#include "support.h"
#include "unary.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

/// The shapes that a reduction of `x` over some dimensions involves.
struct Plan {
  Shape result;
  Shape kept;     ///< the result with a 1 for each reduced dimension
  Shape reduced;  ///< which dimensions
  Shape others;
  int64_t count = 1;  ///< elements behind each result

  Plan(const char* op, const Tensor& x, const Dims& dims, bool keepdim) : kept(x.shape()) {
    const auto chosen = chosen_dims(op, dims, x.dim());
    for (int d = 0; d < x.dim(); ++d) {
      (chosen[d] ? reduced : others).push_back(d);
      if (chosen[d]) count *= std::exchange(kept[d], 1);
      if (!chosen[d] || keepdim) result.push_back(kept[d]);
    }
  }
};

/// Fills `out`, and `positions` if it is defined.
void run_reduction(Combine combine, const Tensor& x, const Plan& plan, const Tensor& out,
                   const Tensor& positions = {}) {
  const int count = plan.reduced.size();
  int first = count > 0 ? static_cast<int>(plan.reduced[0]) : 0;
  Tensor in = x;
  if (count > 0 && plan.reduced.back() != first + count - 1) {
    // The kernel reduces one run of neighbouring dimensions.
    first = plan.others.size();
    in = permute(alias(x), appended(plan.others, plan.reduced));
  }
  in = dense(in);
  const Shape shape = around(in.shape(), first, first + count);
  const Shape flat = {shape[0], shape[2]};
  backend(x.device()).reduce({combine, view_as(out, flat), view_as(positions, flat), view_as(in, shape)});
}

Plan extreme_plan(const char* op, const Tensor& x, const Dims& dims, bool keepdim) {
  const Plan plan(op, x, dims, keepdim);
  check(plan.count > 0, "{}: there are no elements to choose from in {}", op, x.shape());
  return plan;
}

Tensor extreme(const char* op, Combine combine, const Tensor& x, const Dims& dims, bool keepdim) {
  const Plan plan = extreme_plan(op, x, dims, keepdim);
  const Tensor out = allocate(plan.result, x.dtype(), x.device());
  run_reduction(combine, x, plan, out);
  return record_plain(op, out, {x}, {x, out}, [dims, kept = plan.kept](const Backward& pass) {
    const Tensor winners = pass.saved(0) == reshape(pass.saved(1), kept) || isnan(pass.saved(0));
    return Tensors{where(winners, reshape(pass.grad(), kept) / sum(winners, dims, true), 0)};
  });
}

Tensor extreme_position(const char* op, Combine combine, const Tensor& x, std::optional<int> dim, bool keepdim) {
  const Plan plan = extreme_plan(op, x, dim ? Dims(*dim) : Dims(), keepdim);
  Tensor positions = allocate(plan.result, int64, x.device());
  run_reduction(combine, x, plan, allocate(plan.result, x.dtype(), x.device()), positions);
  return positions;
}

ValuesAndIndices extreme_along(const char* op, Combine combine, const Tensor& x, int dim, bool keepdim) {
  const Tensor indices = extreme_position(op, combine, x, dim, true);
  const Tensor values = gather(x, dim, indices);
  if (keepdim) return {values, indices};
  return {squeeze(values, dim), squeeze(indices, dim)};
}

Tensor running_sum(const Tensor& x, int dim, bool reverse) {
  const Tensor in = dense(x);
  const Tensor out = allocate(x.shape(), std::max(x.dtype(), int64), x.device());
  const Shape shape = around(x.shape(), dim, dim + 1);
  backend(x.device()).scan({view_as(out, shape), view_as(in, shape), reverse});
  return record_plain("cumsum", out, {x}, {},
                      [=](const Backward& pass) { return Tensors{running_sum(pass.grad(), dim, !reverse)}; });
}

/// `x` in the dtype that a chain of ops on it should run in, so that bfloat16 is rounded only once.
Tensor widened(const char* op, const Tensor& x) {
  check_floating(op, x);
  return to(x, wide(x.dtype()));
}

/// What to subtract so that exp cannot overflow. The results do not depend on it, so it needs no gradient.
Tensor shift_for(const char* op, const Tensor& x, const Dims& dims) {
  const Plan plan(op, x, dims, true);
  return plan.count == 0 ? zeros(plan.kept, like(x)) : amax(alias(x), dims, true);
}

/// A square root whose gradient at 0 is 0, as that of a norm is taken to be.
Tensor root_of_squares(const Tensor& squares) {
  const Tensor is_zero = squares == 0;
  return where(is_zero, 0, sqrt(where(is_zero, 1, squares)));
}

}  // namespace

Tensor detail::sum_as(const Tensor& x, const Dims& dims, DType dtype, bool keepdim) {
  const Plan plan("sum", x, dims, keepdim);
  const Tensor out = allocate(plan.result, dtype, x.device());
  run_reduction(Combine::sum, x, plan, out);
  return record_plain("sum", out, {x}, {}, [kept = plan.kept, shape = x.shape()](const Backward& pass) {
    return Tensors{expand(reshape(pass.grad(), kept), shape)};
  });
}

Tensor sum(const Tensor& x, const Dims& dims, bool keepdim) {
  return sum_as(x, dims, std::max(x.dtype(), int64), keepdim);
}

Tensor mean(const Tensor& x, const Dims& dims, bool keepdim) {
  check_floating("mean", x);
  const int64_t count = Plan("mean", x, dims, keepdim).count;
  return to(sum_as(x, dims, wide(x.dtype()), keepdim) / count, x.dtype());
}

Tensor var(const Tensor& x, const Dims& dims, const VarianceOptions& options) {
  const auto count = static_cast<double>(Plan("var", x, dims, true).count);
  const Tensor values = widened("var", x);
  const Tensor total = sum(square(values - mean(values, dims, true)), dims, options.keepdim);
  return to(total / std::max(count - options.correction, 0.0), x.dtype());
}

Tensor stddev(const Tensor& x, const Dims& dims, const VarianceOptions& options) {
  return to(root_of_squares(var(widened("stddev", x), dims, options)), x.dtype());
}

Tensor norm(const Tensor& x, const Dims& dims, bool keepdim) {
  chosen_dims("norm", dims, x.dim());
  return to(root_of_squares(sum(square(widened("norm", x)), dims, keepdim)), x.dtype());
}

Tensor amax(const Tensor& x, const Dims& dims, bool keepdim) { return extreme("amax", Combine::max, x, dims, keepdim); }
Tensor amin(const Tensor& x, const Dims& dims, bool keepdim) { return extreme("amin", Combine::min, x, dims, keepdim); }
ValuesAndIndices max(const Tensor& x, int dim, bool keepdim) {
  return extreme_along("max", Combine::max, x, dim, keepdim);
}
ValuesAndIndices min(const Tensor& x, int dim, bool keepdim) {
  return extreme_along("min", Combine::min, x, dim, keepdim);
}
Tensor argmax(const Tensor& x, std::optional<int> dim, bool keepdim) {
  return extreme_position("argmax", Combine::max, x, dim, keepdim);
}
Tensor argmin(const Tensor& x, std::optional<int> dim, bool keepdim) {
  return extreme_position("argmin", Combine::min, x, dim, keepdim);
}
Tensor any(const Tensor& x, const Dims& dims, bool keepdim) { return sum(x != 0, dims, keepdim) != 0; }
Tensor all(const Tensor& x, const Dims& dims, bool keepdim) { return sum(x == 0, dims, keepdim) == 0; }

Tensor cumsum(const Tensor& x, int dim) { return running_sum(x, wrap_dim("cumsum", dim, x.dim()), false); }

Tensor logsumexp(const Tensor& x, const Dims& dims, bool keepdim) {
  const DType dtype = is_floating(x.dtype()) ? x.dtype() : float32;
  const Tensor values = to(x, wide(dtype));
  const Tensor top = shift_for("logsumexp", values, dims);
  const Tensor shift = where(isfinite(top), top, 0);
  const Tensor total = sum(exp(values - shift), dims, keepdim);
  return to(log(total) + reshape(shift, total.shape()), dtype);
}

Tensor softmax(const Tensor& x, int dim) {
  const Tensor values = widened("softmax", x);
  const Tensor weights = exp(values - shift_for("softmax", values, dim));
  return to(weights / sum(weights, dim, true), x.dtype());
}

Tensor log_softmax(const Tensor& x, int dim) {
  const Tensor values = widened("log_softmax", x);
  const Tensor shifted = values - shift_for("log_softmax", values, dim);
  if (x.numel() == 0) return to(shifted, x.dtype());
  return to(shifted - log(sum(exp(shifted), dim, true)), x.dtype());
}

bool allclose(const Tensor& a, const Tensor& b, double rtol, double atol) {
  if (a.shape() != b.shape()) return false;
  check_same_device("allclose", {a, b});
  const NoGrad no_grad;
  const DetectAnomaly off(false);
  const Tensor reference = to(b, float64);
  const Tensor gap = abs(to(a, float64) - reference);
  return all(a == b || (isfinite(gap) && gap <= atol + rtol * abs(reference))).item<bool>();
}

}  // namespace flashgrad
