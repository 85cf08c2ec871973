// The ops of indexing.h that write by index.
#include <limits>

#include "arithmetic.h"
#include "by_index.h"
#include "creation.h"
#include "indexing.h"
#include "reduction.h"
#include "unary.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

/// Where a scatter writes each element of its source. Backward functions rebuild it from the saved index.
struct Destinations {
  const char* op;
  int dim;
  Tensor index;

  Tensor take(const Tensor& table) const { return take_at(op, table, dim, index); }
  Tensor add(const Tensor& table, const Tensor& source) const { return add_at(op, table, dim, index, source); }
  Tensor merge(Merge how, const Tensor& table, const Tensor& source) const {
    return merged_at(op, how, table, dim, index, source);
  }
};

Destinations destinations_in(const char* op, const Tensor& x, int dim, const Tensor& index) {
  const int at = wrap_dim(op, dim, x.dim());
  check_index_fits(op, x, at, index);
  return {op, at, as_index(op, index)};
}

void check_alike(const char* op, const Tensor& x, const Tensor& source) {
  check_same_device(op, {x, source});
  check(x.dtype() == source.dtype(), "{}: the dtypes differ: {} and {}", op, x.dtype(), source.dtype());
}

/// The part of `source` that has destinations.
Tensor sent_part(const Destinations& into, const Tensor& x, Tensor source) {
  check_alike(into.op, x, source);
  const Shape& shape = into.index.shape();
  bool fits = shape.size() == source.dim();
  for (int d = 0; d < shape.size() && fits; ++d) fits = shape[d] <= source.shape()[d];
  check(fits, "{}: the index {} does not fit within the source {}", into.op, shape, source.shape());
  for (int d = 0; d < shape.size(); ++d) {
    if (shape[d] < source.shape()[d]) source = narrow(source, d, 0, shape[d]);
  }
  return source;
}

Tensor repeated(Number value, const Shape& shape, const TensorOptions& options) {
  return expand(full({}, value, options), shape);
}

Tensor replace_at(const Destinations& into, const Tensor& x, const Tensor& source);

/// Splits the gradient of `replace_at` into x's and the source's. This function and `replace_at` are each other's
/// gradient.
Tensors split_gradient(const Destinations& into, const Tensor& grad) {
  const Tensor kept = copy_of(grad), moved = allocate(into.index.shape(), grad.dtype(), grad.device());
  IndexArgs args = index_args(into.op, kept, into.dim, into.index, moved);
  args.moves = true;
  backend(grad.device()).gather(args);
  const auto backward = [op = into.op, dim = into.dim, shape = grad.shape(),
                         options = like(grad)](const Backward& pass) {
    const Tensor& index = pass.saved(0);
    const auto or_zeros = [&](int output, const Shape& sizes) {
      return pass.grad(output).defined() ? pass.grad(output) : repeated(0, sizes, options);
    };
    return Tensors{replace_at({op, dim, index}, or_zeros(0, shape), or_zeros(1, index.shape()))};
  };
  return record_outputs({kept, moved}, {into.op, {grad}, {into.index}, backward, true});
}

Tensor replace_at(const Destinations& into, const Tensor& x, const Tensor& source) {
  const auto backward = [op = into.op, dim = into.dim](const Backward& pass) {
    const Destinations to = {op, dim, pass.saved(0)};
    if (pass.needs(1)) return split_gradient(to, pass.grad());
    return Tensors{replace_at(to, pass.grad(), repeated(0, to.index.shape(), like(pass.grad()))), {}};
  };
  return record_plain(into.op, into.merge(Merge::replace, x, source), {x, source}, {into.index}, backward);
}

/// How many source elements are scattered to each element of `x`. Along a dimension where the index is broadcast, the
/// counts have size 1.
Tensor hit_counts(Destinations into, const Tensor& x) {
  Shape shape = x.shape();
  for (int d = 0; d < x.dim(); ++d) {
    if (d == into.dim || into.index.strides()[d] != 0 || into.index.shape()[d] != shape[d] || shape[d] == 0) continue;
    into.index = narrow(into.index, d, 0, shape[d] = 1);
  }
  const TensorOptions options = {int64, x.device()};
  return into.add(repeated(0, shape, options), repeated(1, into.index.shape(), options));
}

/// `x` with `value` at each position that is scattered to.
Tensor cleared(const Tensor& x, const Tensor& counts, Number value) { return masked_fill(x, counts > 0, value); }

Tensor mean_at(const Destinations& into, const Tensor& x, const Tensor& source, bool include_self) {
  const Tensor counts = hit_counts(into, x);
  const Tensor total = into.add(include_self ? x : cleared(x, counts, 0), source);
  const Tensor terms = to(include_self ? counts + 1 : maximum(counts, 1), x.dtype());
  return is_floating(x.dtype()) ? total / terms : floor_divide(total, terms);
}

Tensor extreme_at(const Destinations& into, Merge how, const Tensor& x, const Tensor& source, bool include_self) {
  const Number worst = is_floating(x.dtype())
                           ? Number((how == Merge::max ? -1 : 1) * std::numeric_limits<double>::infinity())
                           : Number(how == Merge::max ? INT64_MIN : INT64_MAX);
  const Tensor left_out = include_self ? Tensor() : hit_counts(into, x) > 0;
  const Tensor out = into.merge(how, include_self ? x : masked_fill(alias(x), left_out, worst), source);
  const auto backward = [op = into.op, dim = into.dim](const Backward& pass) {
    const Destinations at = {op, dim, pass.saved(0)};
    const Tensor best = alias(pass.saved(3));
    const auto wins = [](const Tensor& values, const Tensor& bar) { return values == bar || isnan(values); };
    Tensor own_wins = wins(pass.saved(1), best);
    if (pass.saved(4).defined()) own_wins = own_wins && !pass.saved(4);
    const Tensor sent_wins = wins(pass.saved(2), at.take(best));
    const Tensor share = pass.grad() / at.add(to(own_wins, best.dtype()), to(sent_wins, best.dtype()));
    return Tensors{pass.needs(0) ? where(own_wins, share, 0) : Tensor(),
                   pass.needs(1) ? where(sent_wins, at.take(share), 0) : Tensor()};
  };
  return record_plain(into.op, out, {x, source}, {into.index, x, source, out, left_out}, backward);
}

Tensor product_at(const Destinations& into, const Tensor& x, const Tensor& source);

/// The identity on `x`, which throws if a third-order gradient passes through it where more than two factors are 0.
Tensor up_to_second_order(const Tensor& x, const Tensor& zero_count) {
  return record_plain("scatter_reduce", alias(x), {x}, {zero_count}, [](const Backward& pass) {
    check(!grad_enabled() || !any(pass.saved(0) > 2).item<bool>(),
          "scatter_reduce: prod has no gradients past the second order where more than two factors are 0");
    return Tensors{pass.grad()};
  });
}

/// A factor's gradient is the product of the others: a quotient, unless the factor is 0. Then it is the product of the
/// factors that are not 0, times the other zeros.
Tensors product_gradients(const Destinations& into, const Tensor& grad, const Tensor& x, const Tensor& source,
                          const Tensor& product) {
  const Tensor own_is_zero = x == 0, sent_is_zero = source == 0;
  const Tensor own = where(own_is_zero, 1, x), sent = where(sent_is_zero, 1, source);
  const Tensor zero_count = into.add(to(own_is_zero, x.dtype()), to(sent_is_zero, x.dtype()));
  const Tensor whole = grad * product, without_zeros = grad * product_at(into, own, sent);
  Tensor at_own_zero = where(zero_count == 1, without_zeros, 0);
  Tensor at_sent_zero = into.take(at_own_zero);
  if (grad_enabled()) {
    // With exactly two zeros, each one's gradient is 0 but depends on the other, which is their sum minus itself.
    const Tensor own_zeros = where(own_is_zero, x, 0), sent_zeros = where(sent_is_zero, source, 0);
    const Tensor both = up_to_second_order(into.add(own_zeros, sent_zeros), zero_count);
    const Tensor slope = where(zero_count == 2, without_zeros, 0);
    at_own_zero = at_own_zero + slope * (both - own_zeros);
    at_sent_zero = at_sent_zero + into.take(slope) * (into.take(both) - sent_zeros);
  }
  return {where(own_is_zero, at_own_zero, whole / own), where(sent_is_zero, at_sent_zero, into.take(whole) / sent)};
}

Tensor product_at(const Destinations& into, const Tensor& x, const Tensor& source) {
  const Tensor out = into.merge(Merge::multiply, x, source);
  const auto backward = [op = into.op, dim = into.dim](const Backward& pass) {
    return product_gradients({op, dim, pass.saved(0)}, pass.grad(), pass.saved(1), pass.saved(2), pass.saved(3));
  };
  return record_plain(into.op, out, {x, source}, {into.index, x, source, out}, backward);
}

/// `x` and `source` are already in their `wide` dtype.
Tensor reduce_at(const Destinations& into, const Tensor& x, const Tensor& source, std::string_view reduce,
                 bool include_self) {
  const auto start = [&](int neutral) { return include_self ? x : cleared(x, hit_counts(into, x), neutral); };
  if (reduce == "sum") return into.add(start(0), source);
  if (reduce == "prod") return product_at(into, start(1), source);
  if (reduce == "mean") return mean_at(into, x, source, include_self);
  check(reduce == "amax" || reduce == "amin",
        R"(scatter_reduce: reduce must be "sum", "prod", "mean", "amax" or "amin", not "{}")", reduce);
  return extreme_at(into, reduce == "amax" ? Merge::max : Merge::min, x, source, include_self);
}

}  // namespace

Tensor scatter(const Tensor& x, Dim dim, const Tensor& index, const Operand& source) {
  FG_OP;
  const Destinations into = destinations_in("scatter", x, dim, index);
  if (!source.number) return replace_at(into, x, sent_part(into, x, source.tensor));
  check_holds("scatter", x.dtype(), *source.number);
  return replace_at(into, x, repeated(*source.number, index.shape(), like(x)));
}

Tensor scatter_add(const Tensor& x, Dim dim, const Tensor& index, const Tensor& source) {
  FG_OP;
  const Destinations into = destinations_in("scatter_add", x, dim, index);
  return into.add(x, sent_part(into, x, source));
}

Tensor scatter_reduce(const Tensor& x, Dim dim, const Tensor& index, const Tensor& source, std::string_view reduce,
                      const ScatterReduceOptions& options) {
  FG_OP;
  const Destinations into = destinations_in("scatter_reduce", x, dim, index);
  check(reduce != "mean" || x.dtype() != boolean, "scatter_reduce: bools have no mean");
  const DType compute = wide(x.dtype());
  const Tensor sent = to(sent_part(into, x, source), compute);
  return to(reduce_at(into, to(x, compute), sent, reduce, options.include_self), x.dtype());
}

Tensor index_add(const Tensor& x, Dim dim, const Tensor& index, const Tensor& source, Number alpha) {
  FG_OP;
  const int at = wrap_dim("index_add", dim, x.dim());
  check_alike("index_add", x, source);
  const Destinations into = destinations_in("index_add", x, at, index_of_slices("index_add", index, at, x.shape()));
  check(source.shape() == into.index.shape(), "index_add: {} indices along dimension {} of {} need a source {}, not {}",
        index.numel(), dim, x.shape(), into.index.shape(), source.shape());
  check(is_floating(x.dtype()) || !is_floating(alpha.dtype()), "index_add: alpha must be an integer for {}", x.dtype());
  return into.add(x, alpha.as<double>() == 1 ? source : to(source, wide(x.dtype())) * alpha);
}

}  // namespace flashgrad
