#include "loss.h"

#include <array>

#include "../autograd/fusion.h"
#include "arithmetic.h"
#include "creation.h"
#include "elementwise.h"
#include "products.h"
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

/// The forward pass has already written the gradient for an upstream gradient of 1, which is the usual case.
Tensor rescaled(const Tensor& unit, const Backward& pass) {
  if (!unit.defined()) return {};
  if (pass.grad().dim() > 0) return unit * unsqueeze(pass.grad(), -1);
  Tensor gradient = pass.retains_graph() ? clone(unit) : unit;
  backend(unit.device()).rescale({view_of(gradient), view_of(pass.grad())});
  return gradient;
}

/// Checked targets and options, for logits of this shape and dtype.
struct Classification {
  Classification(const char* op, const Shape& logits, DType dtype, const Tensor& targets,
                 const CrossEntropyOptions& options)
      : options(options) {
    const int rank = static_cast<int>(logits.size());
    check(rank > 0 && logits.sub(0, rank - 1) == targets.shape(),
          "{}: needs logits [..., classes] and targets [...], not {} and {}", op, logits, targets.shape());
    classes = options.classes.value_or(logits.back());
    check(classes > 0 && classes <= logits.back(), "{}: the logits {} do not hold {} classes", op, logits, classes);
    check(options.label_smoothing >= 0 && options.label_smoothing <= 1,
          "{}: label_smoothing must be from 0 to 1, not {}", op, options.label_smoothing);
    const Fusion off(false);  // a few scalars are not worth a compiler's run
    ids = dense(as_index(op, targets));
    const auto count = [&] { return sum_as(ids != options.ignore_index, {}, wide(dtype)); };
    if (options.reduction != Reduction::mean) {
      scale = ones({}, {wide(dtype), ids.device()});
    } else if (dtype != float16) {
      scale = 1 / count();
    } else {
      const Tensor rows = count();
      late_scale = 1 / maximum(rows, 1);
      scale = 1 / minimum(rows, 1);  // a mean of nothing is still NaN
    }
    losses = allocate(targets.shape(), wide(dtype), ids.device());
  }

  /// For the losses of the rows from `first` on, and their gradient, which may be undefined or the logits' own memory.
  CrossEntropyArgs arguments(const Tensor& logits, const Tensor& gradient, int64_t first = 0) const {
    const Shape rows = rows_of(logits);
    const auto part = [&](const Tensor& all) { return view_of(alias(all, {rows[0]}, {1}, first)); };
    return {part(losses), view_as(gradient, rows), view_as(logits, rows),  part(ids), view_of(scale),
            classes,      options.ignore_index,    options.label_smoothing};
  }
  Tensor loss() const {
    const Fusion off(false);
    return options.reduction == Reduction::none ? losses : sum(losses) * scale;
  }

  Tensor finish(const Tensor& recorded) const { return late_scale.defined() ? recorded * late_scale : recorded; }

  CrossEntropyOptions options;
  int64_t classes = 0;
  Tensor ids, scale, losses;
  /// A mean's gradient would vanish in float16 before the loss scale reached it, so that is a sum until `finish`.
  Tensor late_scale;
};

/// Fills in the losses of the rows `x`, from `first` on, and with `wants_gradient` leaves their gradient in `logits`.
/// Returns what each row of that is still to be multiplied by, [rows, 1], if the device has left that out.
Tensor run_chunk(const Classification& task, const Tensor& x, const Tensor& weight, const Tensor& logits, int64_t first,
                 bool wants_gradient) {
  Backend& kernels = backend(x.device());
  const CrossEntropyArgs loss = task.arguments(logits, wants_gradient ? logits : Tensor(), first);
  if (x.numel() > 0 && x.is_contiguous() && weight.is_contiguous()) {
    Tensor factors = allocate({x.size(0), 1}, wide(x.dtype()), x.device());
    if (kernels.linear_cross_entropy({loss, view_of(x), view_of(weight), view_of(factors)})) return factors;
  }
  multiply_into(logits, x, transpose(weight));
  kernels.cross_entropy(loss);
  return {};
}

/// Fills in the losses a chunk at a time, and returns the gradients that are `wanted`, of x [rows, in] and the weight.
/// `upstream` [rows] scales each row's, if it is defined.
Tensors run_in_chunks(const Classification& task, const Tensor& x, const Tensor& weight, int64_t chunk,
                      std::array<bool, 2> wanted, const Tensor& upstream = {}) {
  const NoGrad no_grad;
  const Tensor matrix = values_as(weight, x.dtype());
  const Tensor by_x = wanted[0] ? allocate_like(x) : Tensor();
  const Tensor by_weight = wanted[1] ? allocate(weight.shape(), wide(x.dtype()), x.device()) : Tensor();
  if (wanted[1] && x.size(0) == 0) fill_values(by_weight, 0);
  const Tensor room = allocate({std::min(chunk, x.size(0)), weight.size(0)}, x.dtype(), x.device());
  for (int64_t first = 0; first < x.size(0); first += chunk) {
    const auto rows = [&](const Tensor& all) { return slice(all, 0, first, first + chunk); };
    Tensor logits = narrow(room, 0, 0, rows(x).size(0));
    Tensor factors = run_chunk(task, rows(x), matrix, logits, first, wanted[0] || wanted[1]);
    const auto scaled = [&](const Tensor& from, const Tensor& into) {
      run_formula(Formula::mul, x.dtype(), into, {from, factors});
      return into;
    };
    if (upstream.defined()) {
      Tensor& scalable = factors.defined() ? factors : logits;
      scalable = to(scalable * unsqueeze(rows(upstream), 1), scalable.dtype());
    }
    if (wanted[0]) multiply_into(rows(by_x), logits, matrix);
    if (wanted[0] && factors.defined()) scaled(rows(by_x), rows(by_x));
    if (!wanted[1]) continue;
    const Tensor inputs = factors.defined() ? scaled(rows(x), allocate_like(rows(x))) : rows(x);
    multiply_into(by_weight, transpose(logits), inputs, first == 0 ? 0 : 1);
  }
  return {by_x, by_weight};
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): only an owner can tell that it is the only one
Tensor cross_entropy(Tensor logits, const Tensor& targets, const CrossEntropyOptions& options) {
  FG_OP;
  check_floating("cross_entropy", logits);
  check_same_device("cross_entropy", {logits, targets});
  const Classification task("cross_entropy", logits.shape(), logits.dtype(), targets, options);
  const bool reusable = is_sole_owner(logits) && logits.is_contiguous();
  const Tensor gradient = !needs_grad({logits}) ? Tensor() : reusable ? alias(logits) : allocate_like(logits);
  backend(logits.device()).cross_entropy(task.arguments(dense(logits), gradient));
  const auto backward = [](const Backward& pass) { return Tensors{rescaled(pass.saved(0), pass)}; };
  return task.finish(record(task.loss(), {"cross_entropy", {logits}, {gradient}, backward}));
}

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const CrossEntropyOptions& options, int64_t chunk) {
  FG_OP;
  constexpr const char* op = "linear_cross_entropy";
  const DType dtype = linear_dtype(op, x, weight, {});
  check_same_device(op, {x, targets});
  check(chunk >= 0, "{}: a chunk cannot have {} rows", op, chunk);
  Shape logits = x.shape();
  logits.back() = weight.size(0);
  const Classification task(op, logits, dtype, targets, options);
  const Tensor input = reshape(to(x, dtype), rows_of(x));
  chunk = chunk > 0 ? std::min(chunk, input.size(0) + 1)
                    : std::clamp<int64_t>(ceil_div<int64_t>(input.size(0), 1024) * 64, 256, 4096);

  if (options.reduction != Reduction::none) {
    const Tensors units = run_in_chunks(task, input, weight, chunk, {needs_grad({input}), needs_grad({weight})});
    const auto backward = [](const Backward& pass) {
      return Tensors{rescaled(pass.saved(0), pass), rescaled(pass.saved(1), pass)};
    };
    return task.finish(record(task.loss(), {op, {input, weight}, units, backward}));
  }
  // Each row's gradient has a factor of its own, which comes only with backward. So that makes the logits again.
  run_in_chunks(task, input, weight, chunk, {false, false});
  const auto backward = [options, chunk, logits](const Backward& pass) {
    const Classification again(op, logits, pass.saved(0).dtype(), pass.saved(2), options);
    return run_in_chunks(again, pass.saved(0), pass.saved(1), chunk, {pass.needs(0), pass.needs(1)},
                         flatten(pass.grad()));
  };
  return record(task.loss(), {op, {input, weight}, {input, weight, targets}, backward});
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
