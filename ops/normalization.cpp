#include "normalization.h"

#include "creation.h"
#include "support.h"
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

/// With no `branch`, the result has no sum.
AddNormResult normalize(const char* op, const Tensor& x, const Tensor& branch, const AddNormOptions& options) {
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
  const Tensor input = dense(x);
  const Tensor added = dense(branch);
  const Tensor weight = dense(options.weight, wide(x.dtype()));
  const Tensor bias = dense(options.bias, wide(x.dtype()));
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

  const auto backward = [rms = options.rms, dropout, has_sum = sum.defined()](const Backward& pass) {
    return norm_gradients(pass, rms, dropout, has_sum);
  };
  const Tensors outputs = record_outputs(
      {out, sum},
      {op, {x, branch, options.weight, options.bias}, {sum.defined() ? sum : input, weight, statistics}, backward});
  return {.sum = outputs[1], .normalized = outputs[0]};
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  FG_OP;
  return normalize("layer_norm", x, {}, {.weight = weight, .bias = bias, .eps = eps}).normalized;
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  FG_OP;
  return normalize("rms_norm", x, {}, {.weight = weight, .rms = true, .eps = eps}).normalized;
}

AddNormResult add_norm(const Tensor& x, const Tensor& branch, const AddNormOptions& options) {
  FG_OP;
  check_floating("add_norm", x);
  check_floating("add_norm", branch);
  check(x.shape() == branch.shape(), "add_norm: the shapes differ: {} and {}", x.shape(), branch.shape());
  const DType dtype = promote(x.dtype(), branch.dtype());
  return normalize("add_norm", to(x, dtype), to(branch, dtype), options);
}

}  // namespace flashgrad
