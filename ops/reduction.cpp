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
  Shape kept;         ///< the result with a 1 for each reduced dimension
  int64_t count = 1;  ///< elements behind each result

  Plan(const char* op, const Tensor& x, const Dims& dims, bool keepdim) : kept(x.shape()) {
    const auto chosen = chosen_dims(op, dims, x.dim());
    for (int d = 0; d < x.dim(); ++d) {
      if (chosen[d]) count *= std::exchange(kept[d], 1);
      if (!chosen[d] || keepdim) result.push_back(kept[d]);
    }
  }
};

/// One of a tensor's dimensions, or several neighbours that are all reduced or all kept.
struct Run {
  int64_t size;
  bool reduced;
};

/// x's dimensions as runs, in memory order. Empty if x is not dense, or if that order would misplace the results.
std::optional<std::vector<Run>> runs_in_memory(const Tensor& x, const Plan& plan, bool positions_count) {
  std::vector<int> order;
  for (int d = 0; d < x.dim(); ++d) {
    if (x.shape()[d] != 1) order.push_back(d);
  }
  const bool in_order = x.is_contiguous();
  if (!in_order) std::ranges::stable_sort(order, std::greater(), [&](int d) { return x.strides()[d]; });
  std::vector<Run> runs;
  int64_t stride = x.numel();
  std::array<int, 2> latest = {-1, -1};
  for (const int d : order) {
    const bool reduced = plan.kept[d] != x.shape()[d];
    const bool goes_back = std::exchange(latest[reduced ? 1 : 0], d) > d && (!reduced || positions_count);
    if (!in_order && (goes_back || x.strides()[d] != (stride /= x.shape()[d]))) return {};
    if (runs.empty() || runs.back().reduced != reduced) runs.push_back({1, reduced});
    runs.back().size *= x.shape()[d];
  }
  return runs;
}

/// Reduces the middle of `in`, whose memory is dense as `shape`: [outer, n, inner].
void reduce_run(Combine combine, const Tensor& in, const Shape& shape, const Tensor& out, const Tensor& positions) {
  const int64_t outer = shape[0], n = shape[1], inner = shape[2];
  const DType compute = wide(combine == Combine::sum_of_squares ? out.dtype() : in.dtype());
  if (inner == 1 && ReduceArgs::is_short_row(n, in.dtype()) && !positions.defined() && wide(out.dtype()) == compute) {
    const Shape rows = {outer, n};
    return fusion::submit(
        {.combine = combine,
         .compute = compute,
         .shape = rows,
         .operands = {access_of(alias(out, rows, {1, 0}), rows), access_of(alias(in, rows, {n, 1}), rows)}});
  }
  const Shape flat = {outer, inner};
  backend(in.device()).reduce({combine, view_as(out, flat), view_as(positions, flat), view_as(in, shape)});
}

/// Fills `out`, and `positions` if it is defined. The kernel reduces one run at a time, starting from the last.
void run_reduction(Combine combine, Tensor in, const Plan& plan, const Tensor& out, const Tensor& positions = {}) {
  std::optional<std::vector<Run>> found = runs_in_memory(in, plan, positions.defined());
  if (!found) return run_reduction(combine, copy_of(in), plan, out, positions);
  std::vector<Run>& runs = *found;
  if (std::ranges::none_of(runs, &Run::reduced)) runs.push_back({1, true});
  for (int64_t inner = 1; !runs.empty(); runs.pop_back()) {
    if (!runs.back().reduced) {
      inner *= runs.back().size;
      continue;
    }
    int64_t outer = 1;
    for (size_t i = 0; i + 1 < runs.size(); ++i) outer *= runs[i].size;
    const DType between = combine == Combine::sum_of_squares ? float64
                          : combine == Combine::sum          ? wide(in.dtype())
                                                             : in.dtype();
    const Tensor result = runs.size() <= 2 ? out : allocate({outer, inner}, between, in.device());
    reduce_run(combine, in, {outer, runs.back().size, inner}, result, positions);
    in = result;
    if (combine == Combine::sum_of_squares) combine = Combine::sum;
  }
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

Tensor extreme_position(const char* op, Combine combine, const Tensor& x, std::optional<Dim> dim, bool keepdim) {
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
  const Tensor out = allocate(x.shape(), promote(x.dtype(), int64), x.device());
  const Shape shape = around(x.shape(), dim, dim + 1);
  backend(x.device()).scan({view_as(out, shape), view_as(in, shape), reverse});
  return record_plain("cumsum", out, {x}, {},
                      [=](const Backward& pass) { return Tensors{running_sum(pass.grad(), dim, !reverse)}; });
}

Tensor truth_of(const char* op, Combine combine, const Tensor& x, const Dims& dims, bool keepdim) {
  const Plan plan(op, x, dims, keepdim);
  if (plan.count == 0) return full(plan.result, combine == Combine::min, {boolean, x.device()});
  return extreme(op, combine, x.dtype() == boolean ? x : x != 0, dims, keepdim);
}

/// `x` in at least float32, so that a chain of ops on a 16-bit input rounds only once.
Tensor widened(const char* op, const Tensor& x) {
  check_floating(op, x);
  return to(x, wide(x.dtype()));
}

/// What to subtract so that exp cannot overflow. The results do not depend on it, so it needs no gradient.
Tensor shift_for(const char* op, const Tensor& x, const Dims& dims) {
  const Plan plan(op, x, dims, true);
  return plan.count == 0 ? zeros(plan.kept, like(x)) : amax(alias(x), dims, true);
}

Tensor composed_softmax(const char* op, const Tensor& x, int dim, bool as_log) {
  const Tensor values = widened(op, x);
  const Tensor shifted = values - shift_for(op, values, dim);
  if (x.numel() == 0) return to(shifted, x.dtype());
  const Tensor weights = exp(shifted);
  const Tensor total = sum(weights, dim, true);
  return to(as_log ? shifted - log(total) : weights / total, x.dtype());
}

Tensor normalized_exponentials(const char* op, const Tensor& x, int dim, bool as_log) {
  check_floating(op, x);
  const int at = wrap_dim(op, dim, x.dim());
  // The result, or with `dout` the gradient; undefined if the device has no such kernel.
  const auto run_native = [=, shape = around(x.shape(), at, at + 1)](const Tensor& in, const Tensor& dout) {
    const Tensor out = allocate_like(in);
    return backend(in.device()).softmax({view_as(out, shape), view_as(in, shape), view_as(dout, shape), as_log})
               ? out
               : Tensor();
  };
  const Tensor out = x.numel() > 0 ? run_native(dense(x), {}) : Tensor();
  if (!out.defined()) return composed_softmax(op, x, dim, as_log);
  return record_plain(op, out, {x}, {out}, [=](const Backward& pass) {
    const Tensor &g = pass.grad(), &y = pass.saved(0);
    if (!grad_enabled()) return Tensors{run_native(y, dense(g))};
    return Tensors{as_log ? g - exp(y) * sum(g, dim, true) : y * (g - sum(g * y, dim, true))};
  });
}

/// In float64, which holds the square of every float32.
Tensor sum_of_squares(const Tensor& x, const Dims& dims, bool keepdim) {
  const Plan plan("sum", x, dims, keepdim);
  const Tensor out = allocate(plan.result, float64, x.device());
  run_reduction(Combine::sum_of_squares, x, plan, out);
  return record_plain("sum_of_squares", out, {x}, {x}, [kept = plan.kept](const Backward& pass) {
    return Tensors{pass.saved(0) * to(reshape(2 * pass.grad(), kept), pass.saved(0).dtype())};
  });
}

Tensor wide_variance(const char* op, const Tensor& x, const Dims& dims, const VarianceOptions& options) {
  const auto count = static_cast<double>(Plan(op, x, dims, true).count);
  const Tensor values = widened(op, x);
  return sum_of_squares(values - mean(values, dims, true), dims, options.keepdim) /
         std::max(count - options.correction, 0.0);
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

Tensor sum(const Tensor& x, const Dims& dims, KeepDim keepdim) {
  FG_OP;
  return sum_as(x, dims, sum_dtype(x), keepdim);
}

Tensor mean(const Tensor& x, const Dims& dims, KeepDim keepdim) {
  FG_OP;
  check_floating("mean", x);
  const int64_t count = Plan("mean", x, dims, keepdim).count;
  return to(sum_as(x, dims, wide(x.dtype()), keepdim) / count, x.dtype());
}

Tensor var(const Tensor& x, const Dims& dims, const VarianceOptions& options) {
  FG_OP;
  return to(wide_variance("var", x, dims, options), sum_dtype(x));
}

Tensor stddev(const Tensor& x, const Dims& dims, const VarianceOptions& options) {
  FG_OP;
  return to(root_of_squares(wide_variance("stddev", x, dims, options)), sum_dtype(x));
}

Tensor norm(const Tensor& x, const Dims& dims, KeepDim keepdim) {
  FG_OP;
  chosen_dims("norm", dims, x.dim());
  return to(root_of_squares(sum_of_squares(widened("norm", x), dims, keepdim)), sum_dtype(x));
}

Tensor amax(const Tensor& x, const Dims& dims, KeepDim keepdim) {
  FG_OP;
  return extreme("amax", Combine::max, x, dims, keepdim);
}
Tensor amin(const Tensor& x, const Dims& dims, KeepDim keepdim) {
  FG_OP;
  return extreme("amin", Combine::min, x, dims, keepdim);
}
ValuesAndIndices max(const Tensor& x, Dim dim, KeepDim keepdim) {
  FG_OP;
  return extreme_along("max", Combine::max, x, dim, keepdim);
}
ValuesAndIndices min(const Tensor& x, Dim dim, KeepDim keepdim) {
  FG_OP;
  return extreme_along("min", Combine::min, x, dim, keepdim);
}
Tensor argmax(const Tensor& x, std::optional<Dim> dim, KeepDim keepdim) {
  FG_OP;
  return extreme_position("argmax", Combine::max, x, dim, keepdim);
}
Tensor argmin(const Tensor& x, std::optional<Dim> dim, KeepDim keepdim) {
  FG_OP;
  return extreme_position("argmin", Combine::min, x, dim, keepdim);
}
Tensor any(const Tensor& x, const Dims& dims, KeepDim keepdim) {
  FG_OP;
  return truth_of("any", Combine::max, x, dims, keepdim);
}
Tensor all(const Tensor& x, const Dims& dims, KeepDim keepdim) {
  FG_OP;
  return truth_of("all", Combine::min, x, dims, keepdim);
}

Tensor cumsum(const Tensor& x, Dim dim) {
  FG_OP;
  return running_sum(is_half(x.dtype()) ? to(x, sum_dtype(x)) : x, wrap_dim("cumsum", dim, x.dim()), false);
}

Tensor logsumexp(const Tensor& x, const Dims& dims, KeepDim keepdim) {
  FG_OP;
  const DType dtype = is_floating(x.dtype()) ? x.dtype() : float32;
  const Tensor values = to(x, wide(dtype));
  const Tensor top = shift_for("logsumexp", values, dims);
  const Tensor shift = where(isfinite(top), top, 0);
  const Tensor total = sum(exp(values - shift), dims, keepdim);
  return to(log(total) + reshape(shift, total.shape()), dtype);
}

Tensor softmax(const Tensor& x, Dim dim) {
  FG_OP;
  return normalized_exponentials("softmax", with_full_range(x), dim, false);
}
Tensor log_softmax(const Tensor& x, Dim dim) {
  FG_OP;
  return normalized_exponentials("log_softmax", x, dim, true);
}

bool allclose(const Tensor& a, const Tensor& b, double rtol, double atol) {
  FG_OP;
  if (a.shape() != b.shape()) return false;
  check_same_device("allclose", {a, b});
  const NoGrad no_grad;
  const DetectAnomaly off(false);
  const Tensor reference = to(b, float64);
  const Tensor gap = abs(to(a, float64) - reference);
  return all(a == b || (isfinite(gap) && gap <= atol + rtol * abs(reference))).item<bool>();
}

}  // namespace flashgrad
