#include "loss.h"

#include "arithmetic.h"
#include "creation.h"
#include "reduction.h"
#include "support.h"
#include "unary.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

Tensor reduce(const Tensor& losses, Reduction reduction) {
  return reduction == Reduction::mean ? mean(losses) : reduction == Reduction::sum ? sum(losses) : losses;
}

/// Checks a pair, and returns the input in the dtype that its loss is computed in.
Tensor checked_input(const char* op, const Tensor& input, const Tensor& target) {
  check_floating(op, input);
  check_same_device(op, {input, target});
  check(input.shape() == target.shape(), "{}: the input {} and the target {} differ in shape", op, input.shape(),
        target.shape());
  return to(input, wide(input.dtype()));
}

/// The forward kernel has already written the gradient for an upstream gradient of 1, which is the usual case.
Tensors cross_entropy_gradient(const Backward& pass) {
  const Tensor& unit = pass.saved(0);
  if (pass.grad().dim() > 0) return {unit * unsqueeze(pass.grad(), -1)};
  const Tensor gradient = pass.retains_graph() ? clone(unit) : unit;
  backend(unit.device()).rescale({view_of(gradient), view_of(pass.grad())});
  return {gradient};
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): only an owner can tell that it is the only one
Tensor cross_entropy(Tensor logits, const Tensor& targets, const CrossEntropyOptions& options) {
  FG_OP;
  check_floating("cross_entropy", logits);
  check_same_device("cross_entropy", {logits, targets});
  check(logits.dim() > 0 && logits.shape().sub(0, logits.dim() - 1) == targets.shape(),
        "cross_entropy: needs logits [..., classes] and targets [...], not {} and {}", logits.shape(), targets.shape());
  const int64_t classes = options.classes.value_or(logits.size(-1));
  check(classes > 0 && classes <= logits.size(-1), "cross_entropy: the logits {} do not hold {} classes",
        logits.shape(), classes);
  check(options.label_smoothing >= 0 && options.label_smoothing <= 1,
        "cross_entropy: label_smoothing must be from 0 to 1, not {}", options.label_smoothing);

  const bool reusable = is_sole_owner(logits) && logits.is_contiguous();
  const Tensor input = dense(logits);
  const Tensor ids = dense(as_index("cross_entropy", targets));
  const DType dtype = wide(logits.dtype());
  const Shape rows = rows_of(logits);
  const Tensor scale = options.reduction == Reduction::mean ? 1 / sum_as(ids != options.ignore_index, {}, dtype)
                                                            : ones({}, {dtype, logits.device()});
  const Tensor losses = allocate(targets.shape(), dtype, logits.device());
  const Tensor gradient = !needs_grad({logits}) ? Tensor() : reusable ? alias(logits) : allocate_like(logits);
  backend(logits.device())
      .cross_entropy({view_as(losses, {rows[0]}), view_as(gradient, rows), view_as(input, rows),
                      view_as(ids, {rows[0]}), view_of(scale), classes, options.ignore_index, options.label_smoothing});
  const Tensor loss = options.reduction == Reduction::none ? losses : sum(losses) * scale;
  return record(loss, {"cross_entropy", {logits}, {gradient}, cross_entropy_gradient});
}

Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  FG_OP;
  return reduce(square(checked_input("mse_loss", input, target) - target), reduction);
}

Tensor l1_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  FG_OP;
  return reduce(abs(checked_input("l1_loss", input, target) - target), reduction);
}

Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& target, Reduction reduction) {
  FG_OP;
  const Tensor p = checked_input("binary_cross_entropy", probabilities, target);
  const Tensor y = to(target, p.dtype());
  if (p.device() == Device::cpu) {
    check(!any(p < 0 || p > 1).item<bool>(),
          "binary_cross_entropy: the probabilities must be from 0 to 1; for raw scores use "
          "binary_cross_entropy_with_logits");
  }
  const auto log_of = [](const Tensor& x) { return clamp(log(x), -100); };
  Tensor losses;
  {
    const NoGrad no_grad;
    losses = -(y * log_of(p) + (1 - y) * log_of(1 - p));
  }
  // Differentiating the logarithms as they stand would give 0 / 0 at a probability of 0 or 1.
  const auto backward = [log_of](const Backward& pass) {
    const Tensor& given = pass.saved(0);
    return Tensors{pass.grad() * (given - pass.saved(1)) / clamp(given * (1 - given), 1e-12F),
                   pass.needs(1) ? pass.grad() * (log_of(1 - given) - log_of(given)) : Tensor()};
  };
  return reduce(record_plain("binary_cross_entropy", losses, {p, y}, {p, y}, backward), reduction);
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target, Reduction reduction) {
  FG_OP;
  const Tensor x = checked_input("binary_cross_entropy_with_logits", logits, target);
  return reduce(softplus(-x) + (x - x * target), reduction);
}

}  // namespace flashgrad
