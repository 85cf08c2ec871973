// Batch norm and group norm. Both view x as [batch, channels, positions], and `groups == 0` selects batch norm.
#include "../autograd/engine.h"
#include "arithmetic.h"
#include "creation.h"
#include "elementwise.h"
#include "in_place.h"
#include "joining.h"
#include "normalization.h"
#include "reduction.h"
#include "unary.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

struct Normalized {
  Tensor out;
  Tensor statistics;  ///< [sets, 2]: the mean and the biased variance
};

Tensor by_channel(const char* op, const Tensor& x, std::initializer_list<Tensor> per_channel, double eps) {
  check_floating(op, x);
  check(x.dim() >= 2, "{}: needs [batch, channels, ...], not {}", op, x.shape());
  check(eps >= 0, "{}: eps cannot be negative: {}", op, eps);
  for (const Tensor& values : per_channel) {
    if (!values.defined()) continue;
    check_floating(op, values);
    check_same_device(op, {x, values});
    check(values.shape() == Shape{x.size(1)}, "{}: a weight, bias or statistic {} does not fit the {} channels of {}",
          op, values.shape(), x.size(1), x.shape());
  }
  return reshape(x, around(x.shape(), 1, 2));
}

/// centered * inverse * weight + bias. `inverse` is much smaller than `centered`, so it takes the weight first.
Tensor scale_and_shift(const Tensor& centered, const Tensor& inverse, const Tensor& weight, const Tensor& bias) {
  const auto column = [&](const Tensor& values) { return unsqueeze(to(values, inverse.dtype()), 1); };
  const Tensor scale = weight.defined() ? inverse * column(weight) : inverse;
  return bias.defined() ? multiply_add(centered, scale, column(bias)) : centered * scale;
}

Normalized composed_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t groups, double eps) {
  const Dims dims = groups == 0 ? Dims{0, 2} : Dims{2};
  const Tensor values = to(groups == 0 ? x : reshape(x, {x.size(0), groups, -1}), wide(x.dtype()));
  const Tensor centre = mean(values, dims, true);
  const Tensor centered = values - centre;
  const Tensor variance = mean(square(centered), dims, true);
  Tensor inverse = rsqrt(variance + eps);
  if (groups > 0) inverse = repeat_interleave(inverse, x.size(1) / groups, 1);
  return {to(scale_and_shift(reshape(centered, x.shape()), inverse, weight, bias), x.dtype()),
          stack({flatten(alias(centre)), flatten(alias(variance))}, 1)};
}

bool run_norm_kernel(Device device, const ChannelNormArgs& args) {
  return args.groups == 0 ? backend(device).batch_norm(args) : backend(device).group_norm(args);
}

/// Saved: x, the weight, the statistics.
Tensors channel_norm_gradients(const Backward& pass, int64_t groups, double eps) {
  const Tensor &x = pass.saved(0), &statistics = pass.saved(2);
  if (grad_enabled()) {
    Tensors gradients = composed_gradients(
        pass, {x, pass.saved(1)}, [&](const Tensors& in) { return composed_norm(in[0], in[1], {}, groups, eps).out; });
    gradients.push_back(pass.needs(2) ? sum(pass.grad(), {0, 2}) : Tensor());
    return gradients;
  }
  const Tensor dout = dense(pass.grad()), weight = dense(pass.saved(1), statistics.dtype());
  const Shape terms = x.shape().sub(groups == 0 ? 1 : 0, 2);
  const Tensor dx = allocate_like(x), dweight = empty(terms, like(statistics)), dbias = allocate_like(dweight);
  run_norm_kernel(x.device(), {.out = view_of(dx),
                               .x = view_of(x),
                               .dout = view_of(dout),
                               .weight = view_of(weight),
                               .statistics = view_of(statistics),
                               .dweight = view_of(dweight),
                               .dbias = view_of(dbias),
                               .groups = groups,
                               .eps = eps});
  if (groups == 0) return {dx, dweight, dbias};
  return {dx, pass.needs(1) ? sum(dweight, 0) : Tensor(), pass.needs(2) ? sum(dbias, 0) : Tensor()};
}

Normalized normalize_channels(const char* op, const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t groups,
                              double eps) {
  constexpr int64_t fewest_positions = 8;  // with fewer, the kernel's loops do not pay off
  if (groups > 0 && x.size(2) < fewest_positions) return composed_norm(x, weight, bias, groups, eps);
  const Tensor input = contiguous(x), out = allocate_like(x);
  const Tensor statistics = allocate({groups == 0 ? x.size(1) : x.size(0) * groups, 2}, wide(x.dtype()), x.device());
  const Tensor scale = dense(weight, statistics.dtype()), shift = dense(bias, statistics.dtype());
  const ChannelNormArgs args = {.out = view_of(out),
                                .x = view_of(input),
                                .weight = view_of(scale),
                                .bias = view_of(shift),
                                .statistics = view_of(statistics),
                                .groups = groups,
                                .eps = eps};
  if (!run_norm_kernel(x.device(), args)) return composed_norm(input, weight, bias, groups, eps);
  const auto backward = [=](const Backward& pass) { return channel_norm_gradients(pass, groups, eps); };
  return {record_plain(op, out, {input, weight, bias}, {input, weight, statistics}, backward), statistics};
}

}  // namespace

Tensor batch_norm(const Tensor& x, const BatchNormOptions& options) {
  FG_OP;
  constexpr const char* op = "batch_norm";
  const Tensor &running_mean = options.running_mean, &running_var = options.running_var;
  const Tensor planes = by_channel(op, x, {options.weight, options.bias, running_mean, running_var}, options.eps);
  check(running_mean.defined() == running_var.defined() && (options.training || running_mean.defined()),
        "{}: needs both running statistics, though in training both may be left out", op);
  check(options.momentum >= 0 && options.momentum <= 1, "{}: the momentum must be from 0 to 1, not {}", op,
        options.momentum);
  if (!options.training || x.numel() == 0) {
    const TensorOptions exact = {wide(x.dtype()), x.device()};
    const auto column = [&](const Tensor& values) {
      return values.defined() ? unsqueeze(to(values, *exact.dtype), 1) : ones({1}, exact);
    };
    const Tensor inverse = rsqrt(column(running_var) + options.eps);
    return reshape(to(scale_and_shift(planes - column(running_mean), inverse, options.weight, options.bias), x.dtype()),
                   x.shape());
  }

  const int64_t count = x.numel() / x.size(1);
  check(count > 1, "{}: training needs more than one value in each channel, but the input is {}", op, x.shape());
  const Normalized result = normalize_channels(op, planes, options.weight, options.bias, 0, options.eps);
  if (running_mean.defined()) {
    once_per_forward([&] {
      const Tensor variance =
          select(result.statistics, 1, 1) * (static_cast<double>(count) / static_cast<double>(count - 1));
      // An overflow would corrupt a channel's running statistics for good, so such a channel is skipped. Checking the
      // variance is enough, since it overflows whenever the mean does.
      const Tensor is_finite = isfinite(to(variance, running_var.dtype()));
      lerp_(running_mean, where(is_finite, select(result.statistics, 1, 0), running_mean), options.momentum);
      lerp_(running_var, where(is_finite, variance, running_var), options.momentum);
    });
  }
  return reshape(result.out, x.shape());
}

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias, double eps) {
  FG_OP;
  constexpr const char* op = "group_norm";
  const Tensor planes = by_channel(op, x, {weight, bias}, eps);
  check(groups > 0 && x.size(1) % groups == 0, "{}: the {} channels of {} cannot form {} groups", op, x.size(1),
        x.shape(), groups);
  const Tensor out = x.numel() == 0 ? to(scale_and_shift(planes, ones({1}, like(x)), weight, bias), x.dtype())
                                    : normalize_channels(op, planes, weight, bias, groups, eps).out;
  return reshape(out, x.shape());
}

}  // namespace flashgrad
