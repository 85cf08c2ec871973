#include "random.h"

#include <bit>

#include "../kernels/runtime/capture.h"
#include "arithmetic.h"
#include "indexing.h"
#include "reduction.h"
#include "support.h"
#include "unary.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

Tensor draw_floats(const char* op, Distribution distribution, const Shape& shape, const TensorOptions& options,
                   const Generator& generator) {
  Tensor out = empty(shape, options);
  check_floating(op, out);
  backend(out.device()).generate({distribution, view_of(out), draw_key(generator)});
  return out;
}

/// Converts `values`, which run from `low` to `last`, to the requested dtype, which must hold them all exactly.
Tensor finish_integers(const char* op, const Tensor& values, int64_t low, int64_t last, const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(int64);
  for (const int64_t bound : {low, last}) {
    check_holds(op, dtype, bound);
    const int64_t exact = int64_t{1} << (dtype == boolean ? 0 : std::min(traits(dtype).digits, 53));
    check(dtype == int64 || (bound >= -exact && bound <= exact), "{}: {} cannot hold every integer up to {}", op, dtype,
          bound);
  }
  return to(values, dtype).set_requires_grad(options.requires_grad);
}

/// How many entries of each ascending row of `bounds` are at most each of `values`, by binary search.
Tensor count_at_most(const Tensor& bounds, const Tensor& values) {
  const int64_t last = bounds.size(-1) - 1;
  Tensor count = zeros(values.shape(), {int64, values.device()});
  for (auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(last))); step > 0; step /= 2) {
    const Tensor next = minimum(count + step, last);
    count = where(gather(bounds, -1, next - 1) <= values, next, count);
  }
  return count;
}

Tensor apply_dropout(const Tensor& x, const Dropout& mask) {
  const Tensor in = dense(x);
  const Tensor out = allocate_like(x);
  fusion::submit(fusion::dropout_op(x.shape(), access_of(out, x.shape()), access_of(in, x.shape()), mask));
  return record_plain("dropout", out, {x}, {},
                      [mask](const Backward& pass) { return Tensors{apply_dropout(pass.grad(), mask)}; });
}

}  // namespace

Tensor rand(const Shape& shape, const TensorOptions& options, const Generator& generator) {
  FG_OP;
  return draw_floats("rand", Distribution::uniform, shape, options, generator);
}

Tensor randn(const Shape& shape, const TensorOptions& options, const Generator& generator) {
  FG_OP;
  return draw_floats("randn", Distribution::normal, shape, options, generator);
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, const TensorOptions& options,
               const Generator& generator) {
  FG_OP;
  check(low < high, "randint: the range from {} up to {} is empty", low, high);
  const Tensor offsets = allocate(shape, int64, options.device);
  const uint64_t bound = static_cast<uint64_t>(high) - static_cast<uint64_t>(low);
  backend(options.device).generate({Distribution::integers, view_of(offsets), draw_key(generator), bound});
  return finish_integers("randint", low == 0 ? offsets : offsets + low, low, high - 1, options);
}

Tensor randperm(int64_t count, const TensorOptions& options, const Generator& generator) {
  FG_OP;
  check(count >= 0, "randperm: the count cannot be negative: {}", count);
  const Tensor order = argsort(rand({count}, {float64, options.device}, generator));
  return finish_integers("randperm", order, 0, std::max<int64_t>(count - 1, 0), options);
}

Tensor multinomial(const Tensor& weights, int64_t samples, bool replacement, const Generator& generator) {
  FG_OP;
  check_floating("multinomial", weights);
  check((weights.dim() == 1 || weights.dim() == 2) && weights.size(-1) > 0,
        "multinomial: the weights must be [classes] or [rows, classes], not {}", weights.shape());
  check(samples > 0, "multinomial: the number of samples must be positive, not {}", samples);
  check_not_capturing("multinomial");
  const NoGrad no_grad;
  const Tensor largest = amax(weights, -1);
  check(all(isfinite(largest) && amin(weights, -1) >= 0).item<bool>(),
        "multinomial: the weights must be finite and not negative");
  const int64_t needed = replacement ? 1 : samples;
  check(all(needed == 1 ? largest > 0 : sum(weights > 0, -1) >= needed).item<bool>(),
        "multinomial: each row of the weights {} needs at least {} above zero", weights.shape(), needed);

  const Tensor exact = to(weights, float64);
  if (!replacement) {
    // Divide each weight by an Exp(1) draw: the largest quotients are a sample without replacement.
    const Tensor exponentials = -log1p(-rand(exact.shape(), like(exact), generator));
    return topk(where(exact > 0, exact / exponentials, -1), samples).indices;
  }
  Shape shape = exact.shape();
  shape.back() = samples;
  const Tensor bounds = cumsum(exact, -1);
  return count_at_most(bounds, rand(shape, like(exact), generator) * slice(bounds, -1, -1));
}

Tensor dropout(const Tensor& x, double rate, bool training, const Generator& generator) {
  FG_OP;
  check_floating("dropout", x);
  check_dropout_rate("dropout", rate);
  const Dropout mask = draw_dropout("dropout", training ? rate : 0, generator);
  return mask.active() ? apply_dropout(x, mask) : x;
}

}  // namespace flashgrad
