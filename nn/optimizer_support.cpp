#include "optimizer_support.h"

#include <cmath>
#include <unordered_set>

#include "../kernels/runtime/capture.h"
#include "../ops/views.h"
#include "../tensor/impl.h"

namespace flashgrad::detail {
namespace {

/// A strided gradient is replaced by a contiguous one, which the parameter keeps.
View dense_gradient(const Tensor& parameter) {
  if (!parameter.grad().is_contiguous()) parameter.set_grad(dense(parameter.grad()));
  return view_of(parameter.grad());
}

}  // namespace

Tensor live_scalar(const std::function<double()>& compute, Device device) {
  const Live<double> number = live(compute);
  Tensor scalar = allocate({}, float64, device);
  const View replayed = {const_cast<double*>(number.replayed), float64};
  backend(device).map({.compute = float64, .out = view_of(scalar), .inputs = {replayed}, .constants = {number.value}});
  return scalar;
}

Tensors with_gradients(Tensors parameters) {
  std::unordered_set<const TensorImpl*> seen;
  std::erase_if(parameters, [&](const Tensor& parameter) {
    return !parameter.grad().defined() || !seen.insert(&parameter.impl()).second;
  });
  return parameters;
}

void rescale_gradients(const Tensors& parameters, const Tensor& factor) {
  const Tensor narrow_factor = to(factor, float32);
  for (const Tensor& parameter : parameters) {
    const Tensor own = parameter.dtype() == float64 ? to(factor, float64) : narrow_factor;
    backend(factor.device()).rescale({dense_gradient(parameter), view_of(own)});
    mark_changed(parameter.grad());
  }
}

Tensor gradient_sum_of_squares(const char* op, const Tensors& parameters) {
  std::vector<View> views;
  for (const Tensor& parameter : parameters) {
    check_same_device(op, {parameters.front(), parameter});
    views.push_back(dense_gradient(parameter));
  }
  Tensor total = allocate({}, float64, parameters.front().device());
  backend(total.device()).sum_of_squares({view_of(total), std::move(views)});
  return total;
}

View low_precision_of(const Tensor& parameter, const Tensor& skip) {
  const Tensor& copy = parameter.impl().low_precision;
  if (skip.defined() && copy.defined()) values_as(parameter, copy.dtype());
  return view_of(copy);
}

void check_fraction(const char* op, const char* option, double value) {
  check(value >= 0 && value < 1, "{}: {} must be at least 0 and below 1, not {}", op, option, value);
}

void check_not_negative(const char* op, const char* option, double value) {
  check(value >= 0 && std::isfinite(value), "{}: {} must be finite and not negative, not {}", op, option, value);
}

}  // namespace flashgrad::detail
