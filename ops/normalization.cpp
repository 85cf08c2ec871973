#include "normalization.h"

#include "arithmetic.h"
#include "creation.h"
#include "reduction.h"
#include "support.h"
#include "unary.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

// Inputs: x, branch, weight, bias. Outputs: the normalised tensor, the sum. Saved: what was normalised, weight,
// statistics.
Tensors norm_gradients(const Backward& pass, bool rms, const Dropout& dropout, bool has_sum) {
  const Tensor& x = pass.saved(0);
  const Tensor& statistics = pass.saved(2);
  const Shape rows = rows_of(x);
  const Tensor dout = pass.grad(0).defined() ? dense(pass.grad(0)) : zeros_like(x);
  const Tensor dsum = has_sum ? dense(pass.grad(1)) : Tensor();
  const Tensor dx = allocate_like(x);
  const Tensor dbranch = dropout.active() && pass.needs(1) ? allocate_like(x) : Tensor();
  const auto affine_gradient = [&](int input) {
    return pass.needs(input) ? empty({rows[1]}, like(statistics)) : Tensor();
  };
  const Tensor dweight = affine_gradient(2);
  const Tensor dbias = affine_gradient(3);

  backend(x.device())
      .norm_backward({.dx = view_as(dx, rows),
                      .dbranch = view_as(dbranch, rows),
                      .dweight = view_of(dweight),
                      .dbias = view_of(dbias),
                      .dout = view_as(dout, rows),
                      .dsum = view_as(dsum, rows),
                      .x = view_as(x, rows),
                      .weight = view_of(pass.saved(1)),
                      .statistics = view_of(statistics),
                      .rms = rms,
                      .dropout = dropout});
  return {dx, dbranch.defined() ? dbranch : dx, dweight, dbias};
}

/// What `dropout` multiplies each element of a tensor like `x` by.
Tensor dropout_factors(const Tensor& x, const Dropout& dropout) {
  const Tensor before = ones_like(x);
  Tensor after = allocate_like(x);
  fusion::submit(fusion::dropout_op(x.shape(), access_of(after, x.shape()), access_of(before, x.shape()), dropout));
  return after;
}

/// `norm_gradients` in plain ops, for a backward pass that is itself recorded. The statistics are outside the graph, so
/// it works them out again.
Tensors composed_norm_gradients(const Backward& pass, bool rms, double eps, const Dropout& dropout, bool has_sum) {
  const DType dtype = pass.saved(2).dtype();
  const Tensor x = to(pass.saved(0), dtype), &weight = pass.saved(1);
  const auto centered = [&](const Tensor& rows) { return rms ? rows : rows - mean(rows, -1, true); };
  const Tensor deviations = centered(x);
  const Tensor inverse = rsqrt(mean(square(deviations), -1, true) + eps);
  const Tensor normalized = deviations * inverse;

  const Tensor dout = pass.grad(0).defined() ? to(pass.grad(0), dtype) : zeros_like(x);
  const Tensor weighted = weight.defined() ? dout * weight : dout;
  Tensor dx = inverse * (centered(weighted) - normalized * mean(weighted * normalized, -1, true));
  if (has_sum && pass.grad(1).defined()) dx = dx + to(pass.grad(1), dtype);
  const Shape width = {x.size(-1)};
  return {dx, dropout.active() ? dx * dropout_factors(x, dropout) : dx,
          pass.needs(2) ? sum_to(dout * normalized, width) : Tensor(), pass.needs(3) ? sum_to(dout, width) : Tensor()};
}

/// With no `branch`, the result has no sum.
AddNormResult normalize_rows(const char* op, const Tensor& x, const Tensor& branch, const AddNormOptions& options) {
  check_floating(op, x);
  check(x.dim() > 0, "{}: the tensor has no dimensions", op);
  check(options.eps >= 0, "{}: eps cannot be negative: {}", op, options.eps);
  check_same_device(op, {x, branch, options.weight, options.bias});
  for (const Tensor& affine : {options.weight, options.bias}) {
    if (!affine.defined()) continue;
    check_floating(op, affine);
    check(affine.shape() == Shape{x.size(-1)}, "{}: a weight or bias {} does not fit the input {}", op, affine.shape(),
          x.shape());
  }

  const Shape rows = rows_of(x);
  const Dropout dropout = draw_dropout(op, options.dropout, options.generator);
  // What backward reads stays in the graph, for higher orders.
  const Tensor input = contiguous(x);
  const auto widened = [dtype = wide(x.dtype())](const Tensor& affine) {
    if (!affine.defined()) return affine;
    return contiguous(affine.dtype() == dtype || needs_grad({affine}) ? to(affine, dtype) : values_as(affine, dtype));
  };
  const Tensor weight = widened(options.weight);
  const Tensor added = dense(branch);
  const Tensor bias = options.bias.defined() ? dense(values_as(options.bias, wide(x.dtype()))) : Tensor();
  const Tensor out = allocate_like(x);
  const Tensor sum = branch.defined() ? allocate_like(x) : Tensor();
  const Tensor statistics = allocate({rows[0], 2}, wide(x.dtype()), x.device());
  backend(x.device())
      .norm({.out = view_as(out, rows),
             .x = view_as(input, rows),
             .branch = view_as(added, rows),
             .sum = view_as(sum, rows),
             .weight = view_of(weight),
             .bias = view_of(bias),
             .statistics = view_of(statistics),
             .rms = options.rms,
             .eps = options.eps,
             .dropout = dropout});

  const auto backward = [rms = options.rms, eps = options.eps, dropout, has_sum = sum.defined()](const Backward& pass) {
    return grad_enabled() ? composed_norm_gradients(pass, rms, eps, dropout, has_sum)
                          : norm_gradients(pass, rms, dropout, has_sum);
  };
  const Tensors outputs = record_outputs(
      {out, sum},
      {op, {input, branch, weight, options.bias}, {sum.defined() ? sum : input, weight, statistics}, backward, true});
  return {.sum = outputs[1], .normalized = outputs[0]};
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  FG_OP;
  return normalize_rows("layer_norm", x, {}, {.weight = weight, .bias = bias, .eps = eps}).normalized;
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  FG_OP;
  return normalize_rows("rms_norm", x, {}, {.weight = weight, .rms = true, .eps = eps}).normalized;
}

AddNormResult add_norm(const Tensor& x, const Tensor& branch, const AddNormOptions& options) {
  FG_OP;
  check_floating("add_norm", x);
  check_floating("add_norm", branch);
  check(x.shape() == branch.shape(), "add_norm: the shapes differ: {} and {}", x.shape(), branch.shape());
  const DType dtype = promote(x.dtype(), branch.dtype());
  return normalize_rows("add_norm", to(x, dtype), to(branch, dtype), options);
}

}  // namespace flashgrad
