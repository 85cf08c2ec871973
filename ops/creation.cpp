#include "creation.h"

#include <cmath>

#include "../kernels/runtime/capture.h"
#include "elementwise.h"

namespace flashgrad {

using namespace detail;

namespace {

/// start + step * i, worked out in `compute`.
Tensor sequence(Number start, Number step, int64_t count, DType compute, const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(default_dtype(compute));
  const bool is_count = dtype == int64 && start.as<double>() == 0 && step.as<double>() == 1;
  const Tensor steps = allocate({count}, is_count || count > INT32_MAX ? int64 : int32, options.device);
  backend(options.device).generate({.distribution = Distribution::sequence, .out = view_of(steps)});
  if (is_count) return steps.set_requires_grad(options.requires_grad);
  Tensor out = empty({count}, {dtype, options.device, options.requires_grad});
  run_formula(Formula::multiply_add, compute, out, {steps, step, start});
  return out;
}

}  // namespace

Tensor empty(const Shape& shape, const TensorOptions& options) {
  Tensor out = allocate(shape, options.dtype.value_or(float32), options.device);
  // Fusion delays an allocation until an op writes the tensor. No op will write this one, so allocate it now.
  view_of(out);
  return out.set_requires_grad(options.requires_grad);
}

Tensor full(const Shape& shape, Number value, const TensorOptions& options) {
  FG_OP;
  const Tensor out = allocate(shape, options.dtype.value_or(default_dtype(value.dtype())), options.device);
  check_holds("full", out.dtype(), value);
  fill_values(out, value);
  return out.set_requires_grad(options.requires_grad);
}

Tensor zeros(const Shape& shape, const TensorOptions& options) {
  FG_OP;
  return full(shape, 0.0, options);
}
Tensor ones(const Shape& shape, const TensorOptions& options) {
  FG_OP;
  return full(shape, 1.0, options);
}

Tensor eye(int64_t size, const TensorOptions& options) {
  FG_OP;
  check(size >= 0, "eye: the size cannot be negative: {}", size);
  Tensor out = zeros({size, size}, options);
  fill_values(alias(out, {size}, {size + 1}), 1);
  return out;
}

Tensor arange(Number end, const TensorOptions& options) {
  FG_OP;
  return arange(0, end, 1, options);
}

Tensor arange(Number start, Number end, Number step, const TensorOptions& options) {
  FG_OP;
  const DType compute = wide(promote(promote(start.dtype(), end.dtype()), step.dtype()));
  const long double count = std::ceil((end.as<long double>() - start.as<long double>()) / step.as<long double>());
  check(count >= 0 && count < 0x1p62, "arange: cannot go from {} to {} in steps of {}", start.as<double>(),
        end.as<double>(), step.as<double>());
  // With floats, the length is computed in float64, so that a range such as (0, 0.3, 0.1) has the same length as in
  // PyTorch.
  const double float_count = std::ceil((end.as<double>() - start.as<double>()) / step.as<double>());
  if (options.dtype && options.dtype != int64 && count > 0) {
    check_holds("arange", *options.dtype, start);
    check_holds("arange", *options.dtype, start.as<double>() + (float_count - 1) * step.as<double>());
  }
  return sequence(start, step, static_cast<int64_t>(compute == int64 ? count : float_count), compute, options);
}

Tensor linspace(double start, double end, int64_t steps, const TensorOptions& options) {
  FG_OP;
  check(steps >= 0, "linspace: the number of steps cannot be negative: {}", steps);
  return sequence(start, steps > 1 ? (end - start) / static_cast<double>(steps - 1) : 0.0, steps, float64, options);
}

Literal::Literal(std::initializer_list<Literal> rows) {
  for (const Literal& row : rows) {
    shape = rows.begin()->shape;
    check(row.shape == shape, "tensor: the rows of the literal differ in shape: {} and {}", shape, row.shape);
    values.insert(values.end(), row.values.begin(), row.values.end());
  }
  shape.insert(0, static_cast<int64_t>(rows.size()));
}

Tensor tensor(const Literal& values, const Shape& shape, const TensorOptions& options) {
  DType widest = values.values.empty() ? float64 : boolean;
  std::vector<double> floats;
  std::vector<int64_t> integers;
  for (const Number& value : values.values) widest = promote(widest, value.dtype());
  for (const Number& value : values.values) {
    is_floating(widest) ? floats.push_back(value.as<double>()) : integers.push_back(value.as<int64_t>());
  }
  const TensorOptions typed = {options.dtype.value_or(default_dtype(widest)), options.device, options.requires_grad};
  return is_floating(widest) ? tensor(floats, shape, typed) : tensor(integers, shape, typed);
}

Tensor detail::from_memory(const void* values, DType dtype, int64_t count, const Shape& shape,
                           const TensorOptions& options) {
  check_not_capturing("tensor");
  const Tensor raw = allocate(resolve_shape("tensor", shape, count), dtype, options.device);
  if (count > 0) runtime(options.device).upload(view_of(raw).data, values, count * element_size(dtype));
  return dense(raw, options.dtype.value_or(dtype)).set_requires_grad(options.requires_grad);
}

}  // namespace flashgrad
