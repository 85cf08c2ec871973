#include "loss.h"

#include <array>
#include <numeric>

#include "../autograd/graph.h"
#include "arithmetic.h"
#include "creation.h"
#include "elementwise.h"
#include "joining.h"
#include "large_fusion.h"
#include "matmul_support.h"
#include "reduction.h"
#include "support.h"
#include "unary.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

void check_not_batchmean(const char* op, Reduction reduction) {
  check(reduction != Reduction::batchmean, "{}: the reduction must be mean, sum or none; only kl_div has batchmean",
        op);
}

Tensor reduce(const char* op, const Tensor& losses, Reduction reduction) {
  check_not_batchmean(op, reduction);
  return reduction == Reduction::mean ? mean(losses) : reduction == Reduction::sum ? sum(losses) : losses;
}

/// The same, but sums row by row if the losses divide into rows. A fused kernel can sum rows, and so never writes the
/// individual losses.
Tensor reduce_by_rows(const char* op, const Tensor& losses, Reduction reduction) {
  const int64_t width = std::gcd<int64_t>(losses.numel(), 1024);
  if (reduction == Reduction::none || width < 64) return reduce(op, losses, reduction);
  return reduce(op, sum(reshape(losses, {-1, width}), 1), reduction) / (reduction == Reduction::mean ? width : 1);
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

/// Checks the targets and options for logits of this shape, and returns the number of classes.
int64_t checked_classes(const char* op, const Shape& logits, const Tensor& targets,
                        const CrossEntropyOptions& options) {
  check(!logits.empty(), "{}: needs logits [..., classes], not {}", op, logits);
  const int64_t classes = options.classes.value_or(logits.back());
  check(classes > 0 && classes <= logits.back(), "{}: the logits {} do not hold {} classes", op, logits, classes);
  const Shape rows = logits.sub(0, logits.size() - 1), &given = targets.shape();
  const bool is_soft = is_floating(targets.dtype());
  check(is_soft ? given == logits || given == appended(rows, {classes}) : given == rows,
        "{}: logits {} need integer targets {} or floating probabilities {}, not {} {}", op, logits, rows,
        appended(rows, {classes}), targets.dtype(), given);
  check(!is_soft || options.ignore_index < 0, "{}: ignore_index needs integer targets, not probabilities", op);
  check(options.label_smoothing >= 0 && options.label_smoothing <= 1, "{}: label_smoothing must be from 0 to 1, not {}",
        op, options.label_smoothing);
  check_not_batchmean(op, options.reduction);
  return classes;
}

/// The columns of `x` that are classes and not padding, in `dtype`.
Tensor class_columns(const Tensor& x, int64_t classes, DType dtype) {
  return to(x.size(-1) == classes ? x : narrow(x, -1, 0, classes), dtype);
}

Tensor smoothed(const Tensor& probabilities, double smoothing) {
  if (smoothing == 0) return probabilities;
  return multiply_add(probabilities, 1 - smoothing, smoothing / static_cast<double>(probabilities.size(-1)));
}

/// Checked targets and options, for logits of this shape and dtype.
struct Classification {
  Classification(const char* op, const Shape& logits, DType dtype, const Tensor& targets,
                 const CrossEntropyOptions& options)
      : options(options), classes(checked_classes(op, logits, targets, options)) {
    const Fusion off(false);  // a few scalars are not worth compiling a kernel
    const TensorOptions exact = {wide(dtype), targets.device()};
    const Shape shape = logits.sub(0, logits.size() - 1);
    if (is_floating(targets.dtype())) {
      probabilities = reshape(alias(targets), rows_of(targets));
    } else {
      ids = dense(as_index(op, targets));
    }
    const auto count = [&] {
      return ids.defined() ? sum_as(ids != options.ignore_index, {}, wide(dtype)) : full({}, shape.numel(), exact);
    };
    if (options.reduction != Reduction::mean) {
      scale = ones({}, exact);
    } else if (dtype != float16) {
      scale = 1 / count();
    } else {
      const Tensor rows = count();
      late_scale = 1 / maximum(rows, 1);
      scale = 1 / minimum(rows, 1);  // a mean of nothing is still NaN
    }
    losses = allocate(shape, wide(dtype), targets.device());
  }

  /// The kernel's arguments for the rows from `first` on. `gradient` may be undefined, or share the logits' memory.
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
  int64_t classes;
  Tensor ids, probabilities;  ///< the targets are one or the other
  Tensor scale, losses;
  /// In float16, a mean's gradient would underflow before the loss scale is applied. So the kernel sums, and `finish`
  /// multiplies by this.
  Tensor late_scale;
};

/// The kernel's gradient `unit` as a differentiable function of the logits at `edge`, for higher orders. The logits may
/// have been overwritten, but each row of `unit` is scale * (softmax - target). That recovers the softmax, which is all
/// that the derivative needs.
Tensor differentiable_gradient(const Classification& task, const Tensor& unit, const Edge& edge) {
  const DType dtype = wide(unit.dtype());
  const Tensor ids = unsqueeze(task.ids, -1), counts = ids != task.options.ignore_index;
  const Tensor chosen = to(ids == arange(task.classes, like(ids)), dtype);
  const Tensor target =
      pad(where(counts, smoothed(chosen, task.options.label_smoothing), 0), {0, unit.size(-1) - task.classes});
  const auto backward = [](const Backward& pass) {
    const Tensor &scale = pass.saved(2), weights = pass.saved(0) + scale * pass.saved(1);
    return Tensors{weights * (pass.grad() - sum(weights * pass.grad(), -1, true) / scale)};
  };
  // This has the logits' place in the graph, but not their values.
  const Tensor logits = edge.node ? alias(unit) : edge.leaf;
  if (edge.node) {
    logits.impl().node = edge.node;
    logits.impl().output_index = edge.output;
    logits.impl().requires_grad = true;
  }
  const Tensor gradient = copy_of(unit, dtype, unit.device());
  // A mean's scale is infinite if no row counts.
  return record_plain("cross_entropy", gradient, {logits}, {gradient, target, where(counts, task.scale, 1)}, backward);
}

/// Computes the losses of the rows `x`, which start at row `first`. With `wants_gradient`, it writes the logits'
/// gradient to `logits`. If the kernel leaves each row of that unscaled, this returns the missing factors [rows, 1].
Tensor run_chunk(const Classification& task, const Tensor& x, const Tensor& weight, const Tensor& logits, int64_t first,
                 bool wants_gradient) {
  Backend& kernels = backend(x.device());
  const CrossEntropyArgs loss = task.arguments(logits, wants_gradient ? logits : Tensor(), first);
  if (x.numel() > 0 && x.is_contiguous() && weight.is_contiguous()) {
    Tensor factors = allocate({x.size(0), 1}, wide(x.dtype()), x.device());
    if (kernels.linear_cross_entropy({loss, view_of(x), view_of(weight), view_of(factors)})) return factors;
  }
  matmul_into(logits, x, transpose(weight));
  kernels.cross_entropy(loss);
  return {};
}

/// The same for probabilities. It also fills these rows of their gradient, `dtargets`, if that is defined.
void run_soft_chunk(const Classification& task, const Tensor& x, const Tensor& weight, const Tensor& logits,
                    int64_t first, bool wants_gradient, const Tensor& dtargets) {
  const auto rows = [&](const Tensor& all) { return narrow(all, 0, first, x.size(0)); };
  const auto fill_classes = [&](const Tensor& padded, const Tensor& values) {
    fill_values(slice(padded, 1, task.classes), 0);
    copy_values(slice(padded, 1, 0, task.classes), values);
  };
  matmul_into(logits, x, transpose(weight));
  const DType dtype = task.losses.dtype();
  const Tensor logs = log_softmax(class_columns(logits, task.classes, dtype));
  const double smoothing = task.options.label_smoothing;
  fused_if_large(logits, [&] {
    const Tensor target = smoothed(class_columns(rows(task.probabilities), task.classes, dtype), smoothing);
    copy_values(rows(flatten(task.losses)), -sum(target * logs, 1));
    if (wants_gradient) fill_classes(logits, (exp(logs) * sum(target, 1, true) - target) * task.scale);
    if (dtargets.defined()) fill_classes(rows(dtargets), logs * (task.scale * (smoothing - 1)));
  });
}

/// Fills in the losses a chunk at a time, and returns the gradients that are `wanted`: of x [rows, in], the weight and
/// the targets. `upstream` [rows] scales each row's, if it is defined.
Tensors run_in_chunks(const Classification& task, const Tensor& x, const Tensor& weight, int64_t chunk,
                      std::array<bool, 3> wanted, const Tensor& upstream = {}) {
  const NoGrad no_grad;
  const Tensor matrix = values_as(weight, x.dtype());
  const Tensor dx = wanted[0] ? allocate_like(x) : Tensor();
  const Tensor dweight = wanted[1] ? allocate(weight.shape(), wide(x.dtype()), x.device()) : Tensor();
  const Tensor dtargets = wanted[2] ? allocate(task.probabilities.shape(), wide(x.dtype()), x.device()) : Tensor();
  if (wanted[1] && x.size(0) == 0) fill_values(dweight, 0);
  const Tensor workspace = allocate({std::min(chunk, x.size(0)), weight.size(0)}, x.dtype(), x.device());
  for (int64_t first = 0; first < x.size(0); first += chunk) {
    const auto rows = [&](const Tensor& all) { return slice(all, 0, first, first + chunk); };
    Tensor logits = narrow(workspace, 0, 0, rows(x).size(0));
    Tensor factors;
    if (task.ids.defined()) {
      factors = run_chunk(task, rows(x), matrix, logits, first, wanted[0] || wanted[1]);
    } else {
      run_soft_chunk(task, rows(x), matrix, logits, first, wanted[0] || wanted[1], dtargets);
    }
    const auto scaled = [&](const Tensor& from, const Tensor& into) {
      run_formula(Formula::mul, x.dtype(), into, {from, factors});
      return into;
    };
    if (upstream.defined()) {
      Tensor& scalable = factors.defined() ? factors : logits;
      scalable = to(scalable * unsqueeze(rows(upstream), 1), scalable.dtype());
    }
    if (wanted[0]) matmul_into(rows(dx), logits, matrix);
    if (wanted[0] && factors.defined()) scaled(rows(dx), rows(dx));
    if (!wanted[1]) continue;
    const Tensor inputs = factors.defined() ? scaled(rows(x), allocate_like(rows(x))) : rows(x);
    matmul_into(dweight, transpose(logits), inputs, first == 0 ? 0 : 1);
  }
  return {dx, dweight, wanted[2] && upstream.defined() ? dtargets * unsqueeze(upstream, 1) : dtargets};
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): by value, so that it can tell if it is the only owner
Tensor cross_entropy(Tensor logits, const Tensor& targets, const CrossEntropyOptions& options) {
  FG_OP;
  static constexpr const char* op = "cross_entropy";
  check_floating(op, logits);
  check_same_device(op, {logits, targets});
  if (is_floating(targets.dtype())) {
    const int64_t classes = checked_classes(op, logits.shape(), targets, options);
    const DType dtype = wide(logits.dtype());
    const Tensor target = smoothed(class_columns(targets, classes, dtype), options.label_smoothing);
    return reduce(op, -sum(target * log_softmax(class_columns(logits, classes, dtype)), -1), options.reduction);
  }

  const Classification task(op, logits.shape(), logits.dtype(), targets, options);
  const bool reusable = is_sole_owner(logits) && logits.is_contiguous();
  const Tensor gradient = !needs_grad({logits}) ? Tensor() : reusable ? alias(logits) : allocate_like(logits);
  backend(logits.device()).cross_entropy(task.arguments(dense(logits), gradient));
  // Only higher orders read the targets again. They are not listed as saved, so that otherwise they may change.
  const VersionStamp stamp = gradient.defined() ? VersionStamp(targets) : VersionStamp();
  const auto backward = [edge = edge_of(logits), targets, stamp, options](const Backward& pass) {
    const Tensor& unit = pass.saved(0);
    if (!grad_enabled()) return Tensors{rescaled(unit, pass)};
    check(VersionStamp(targets) == stamp, "backward: {} needs its targets {}, which have since been changed in place",
          op, targets.shape());
    const Classification again(op, unit.shape(), unit.dtype(), targets, options);
    return Tensors{differentiable_gradient(again, unit, edge) * unsqueeze(pass.grad(), -1)};
  };
  return task.finish(record_plain(op, task.loss(), {logits}, {gradient}, backward));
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
  const Tensor probabilities = needs_grad({targets}) ? reshape(targets, rows_of(targets)) : Tensor();

  if (options.reduction != Reduction::none) {
    const Tensors units =
        run_in_chunks(task, input, weight, chunk, {needs_grad({input}), needs_grad({weight}), probabilities.defined()});
    const auto backward = [](const Backward& pass) {
      return Tensors{rescaled(pass.saved(0), pass), rescaled(pass.saved(1), pass), rescaled(pass.saved(2), pass)};
    };
    return task.finish(record(task.loss(), {op, {input, weight, probabilities}, units, backward}));
  }
  // With no reduction, each row's upstream gradient is known only in backward, so backward recomputes the logits.
  run_in_chunks(task, input, weight, chunk, {});
  const auto backward = [options, chunk, logits](const Backward& pass) {
    const Classification again(op, logits, pass.saved(0).dtype(), pass.saved(2), options);
    return run_in_chunks(again, pass.saved(0), pass.saved(1), chunk, {pass.needs(0), pass.needs(1), pass.needs(2)},
                         flatten(pass.grad()));
  };
  return record(task.loss(), {op, {input, weight, probabilities}, {input, weight, targets}, backward});
}

Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  FG_OP;
  return reduce("mse_loss", square(checked_input("mse_loss", input, target) - target), reduction);
}

Tensor l1_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  FG_OP;
  return reduce("l1_loss", abs(checked_input("l1_loss", input, target) - target), reduction);
}

Tensor huber_loss(const Tensor& input, const Tensor& target, const HuberLossOptions& options) {
  FG_OP;
  const Tensor x = checked_input("huber_loss", input, target);
  const double delta = options.delta;
  check(delta > 0, "huber_loss: delta must be positive, not {}", delta);
  // Backward needs only the clamped difference, which also shows where the second derivative is 1.
  const auto by_slope = [](const Backward& pass) { return Tensors{pass.grad() * pass.saved(0)}; };
  const auto by_curvature = [delta](const Backward& pass) {
    return Tensors{where(abs(pass.saved(0)) < delta, pass.grad(), 0)};
  };
  return fused_if_large(x, [&] {
    const Tensor difference = x - target, values = alias(difference), clamped = clamp(values, -delta, delta);
    const Tensor slope = record_plain("huber_loss", clamped, {difference}, {clamped}, by_curvature);
    const Tensor losses = clamped * multiply_add(clamped, -0.5, values);
    return reduce_by_rows("huber_loss", record_plain("huber_loss", losses, {difference}, {slope}, by_slope),
                          options.reduction);
  });
}

Tensor kl_div(const Tensor& input, const Tensor& target, const KlDivOptions& options) {
  FG_OP;
  const Tensor x = checked_input("kl_div", input, target);
  const Tensor y = to(target, promote(x.dtype(), target.dtype()));
  const Tensor losses =
      fused_if_large(x, [&] { return options.log_target ? exp(y) * (y - x) : y * (log(where(y == 0, 1, y)) - x); });
  if (options.reduction != Reduction::batchmean) return reduce("kl_div", losses, options.reduction);
  return sum(losses) / (x.dim() > 0 ? x.size(0) : 1);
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
  return reduce("binary_cross_entropy", record_plain("binary_cross_entropy", losses, {p, y}, {p, y}, backward),
                reduction);
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target, Reduction reduction) {
  FG_OP;
  const Tensor x = checked_input("binary_cross_entropy_with_logits", logits, target);
  return reduce("binary_cross_entropy_with_logits", softplus(-x) + (x - x * target), reduction);
}

}  // namespace flashgrad
