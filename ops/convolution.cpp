// Where a device has no kernel for these, windows are views, and the ops come from `unfold`, `matmul` and reductions.
#include "convolution.h"

#include <cmath>

#include "arithmetic.h"
#include "creation.h"
#include "indexing.h"
#include "joining.h"
#include "matmul.h"
#include "reduction.h"
#include "support.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

Shape pair(Size2d size) { return {size.height, size.width}; }
int64_t least(Size2d size) { return std::min(size.height, size.width); }
int64_t span_of(const Sliding& s, int axis) { return (s.window[axis] - 1) * s.dilation[axis] + 1; }

Sliding checked_sliding(const char* op, const Tensor& x, Size2d window, const Conv2dOptions& options) {
  check_floating(op, x);
  check(x.dim() == 3 || x.dim() == 4, "{}: needs [batch, channels, height, width], not {}", op, x.shape());
  const auto [stride, padding, dilation, groups] = options;
  check(least(window) > 0 && least(stride) > 0 && least(dilation) > 0 && least(padding) >= 0,
        "{}: the window {}, stride {} and dilation {} must be positive, and the padding {} not negative", op,
        pair(window), pair(stride), pair(dilation), pair(padding));
  const Sliding sliding = {{window.height, window.width},
                           {stride.height, stride.width},
                           {padding.height, padding.width},
                           {dilation.height, dilation.width}};
  const Size2d span = {span_of(sliding, 0), span_of(sliding, 1)};
  check(span.height <= x.size(-2) + 2 * padding.height && span.width <= x.size(-1) + 2 * padding.width,
        "{}: a window that spans {} does not fit {} with padding {}", op, pair(span), x.shape(), pair(padding));
  return sliding;
}

Sliding pooling(const char* op, const Tensor& x, Size2d window, const Pool2dOptions& options) {
  check(2 * options.padding.height <= window.height && 2 * options.padding.width <= window.width,
        "{}: the padding {} is more than half the window {}", op, pair(options.padding), pair(window));
  return checked_sliding(op, x, window, {options.stride.value_or(window), options.padding});
}

/// `shape` with the output's height and width.
Shape slid(Shape shape, const Sliding& s) {
  for (const int axis : {0, 1}) {
    int64_t& size = shape[shape.size() - 2 + axis];
    size = (size + 2 * s.padding[axis] - span_of(s, axis)) / s.stride[axis] + 1;
  }
  return shape;
}

/// [..., height, width] becomes [..., out height, out width, window height, window width].
Tensor windows(const Tensor& x, const Sliding& s, double padding_value) {
  const auto [above, beside] = s.padding;
  Tensor out = above > 0 || beside > 0 ? pad(x, {beside, beside, above, above}, padding_value) : x;
  for (const int axis : {0, 1}) {
    out = slice(unfold(out, x.dim() - 2 + axis, span_of(s, axis), s.stride[axis]), -1, 0, to_end, s.dilation[axis]);
  }
  return out;
}

Tensor composed_convolution(const Tensor& x, const Tensor& weight, const Tensor& bias, const Sliding& sliding,
                            int64_t groups) {
  const Tensor patches = windows(x, sliding, 0);
  const Shape grid = {x.size(0), patches.size(2), patches.size(3)};
  const int64_t channels = weight.size(0);
  const int64_t patch_size = weight.shape().sub(1, 4).numel();
  const Tensor columns = reshape(permute(patches, {1, 4, 5, 0, 2, 3}), {groups, patch_size, grid.numel()});
  Tensor out = matmul(reshape(to(weight, x.dtype()), {groups, channels / groups, patch_size}), columns);
  out = reshape(out, {channels, grid[0], grid[1], grid[2]});
  if (bias.defined()) out = out + reshape(to(bias, out.dtype()), {channels, 1, 1, 1});
  return contiguous(transpose(out, 0, 1));
}

/// Of the input and the weight. Each needs only the other, so one may not have been saved.
Tensors convolution_gradients(const Backward& pass, ConvolutionArgs args) {
  const Tensor dout = dense(pass.grad());
  const auto saved = [&](int i, const View& view) {
    return pass.saved(i).defined() ? pass.saved(i) : zeros(view.shape, like(dout));
  };
  const Tensor x = saved(0, args.x), weight = saved(1, args.weight);
  if (!grad_enabled()) {
    const Tensor dx = pass.needs(0) ? allocate_like(x) : Tensor();
    const Tensor dweight = pass.needs(1) ? allocate(weight.shape(), wide(x.dtype()), x.device()) : Tensor();
    const Tensor input = dense(x), filter = dense(values_as(weight, x.dtype()));
    args = {.x = view_of(input),
            .weight = view_of(filter),
            .dout = view_of(dout),
            .dx = view_of(dx),
            .dweight = view_of(dweight),
            .sliding = args.sliding,
            .groups = args.groups};
    if (backend(x.device()).convolution(args)) return {dx, dweight};
  }
  return composed_gradients(pass, {x, weight}, [&](const Tensors& in) {
    return composed_convolution(in[0], in[1], {}, args.sliding, args.groups);
  });
}

/// Returns whether the device has filled what `kind` says.
bool pool_at_once(PoolArgs::Kind kind, const Tensor& images, const Tensor& pooled, const Sliding& sliding) {
  const auto planes = [](const Tensor& x) {
    return view_as(x, {x.shape().sub(0, x.dim() - 2).numel(), x.size(-2), x.size(-1)});
  };
  return images.numel() > 0 && backend(images.device()).pool({kind, planes(images), planes(pooled), sliding});
}

Tensor window_means(const Tensor& x, const Sliding& sliding);

/// This and `window_means` are each other's gradient.
Tensor spread_means(const Tensor& means, const Shape& shape, const Sliding& sliding) {
  const Tensor out = allocate(shape, means.dtype(), means.device());
  pool_at_once(PoolArgs::spread, out, dense(means), sliding);
  return record_plain("avg_pool2d_backward", out, {means}, {},
                      [=](const Backward& pass) { return Tensors{window_means(pass.grad(), sliding)}; });
}

Tensor window_means(const Tensor& x, const Sliding& sliding) {
  const Tensor out = allocate(slid(x.shape(), sliding), x.dtype(), x.device());
  if (!pool_at_once(PoolArgs::mean, dense(x), out, sliding)) return mean(flatten(windows(x, sliding, 0), -2), -1);
  return record_plain("avg_pool2d", out, {x}, {}, [=, shape = x.shape()](const Backward& pass) {
    return Tensors{spread_means(pass.grad(), shape, sliding)};
  });
}

}  // namespace

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv2dOptions& options) {
  FG_OP;
  check_floating("conv2d", x);
  check_floating("conv2d", weight);
  if (x.dim() == 3) return squeeze(conv2d(unsqueeze(x, 0), weight, bias, options), 0);
  check_same_device("conv2d", {x, weight, bias});
  check(autocast_dtype(x) == autocast_dtype(weight), "conv2d: the dtypes differ: {} and {}", x.dtype(), weight.dtype());
  const int64_t groups = options.groups;
  check(x.dim() == 4 && weight.dim() == 4 && groups > 0 && weight.size(0) % groups == 0 &&
            x.size(1) == weight.size(1) * groups,
        "conv2d: the input {} does not fit the weight {} in {} groups", x.shape(), weight.shape(), groups);
  if (bias.defined()) {
    check(bias.shape() == Shape{weight.size(0)}, "conv2d: the bias {} does not fit the weight {}", bias.shape(),
          weight.shape());
  }
  const Sliding sliding = checked_sliding("conv2d", x, {weight.size(2), weight.size(3)}, options);
  const DType dtype = autocast_dtype(x);
  const Tensor input = contiguous(to(x, dtype));
  // Only a CPU has the kernel, and asking costs a copy of the weight.
  if (x.device() != Device::cpu || x.numel() == 0 || weight.numel() == 0)
    return composed_convolution(input, weight, bias, sliding, groups);

  const Tensor out = allocate(spliced(slid(x.shape(), sliding), 1, 2, {weight.size(0)}), dtype, x.device());
  const Tensor filter = dense(values_as(weight, dtype)), offsets = dense(bias, wide(dtype));
  const ConvolutionArgs args = {.x = view_of(input),
                                .weight = view_of(filter),
                                .bias = view_of(offsets),
                                .out = view_of(out),
                                .sliding = sliding,
                                .groups = groups};
  if (!backend(x.device()).convolution(args)) return composed_convolution(input, weight, bias, sliding, groups);
  const Tensors saved = {weight.requires_grad() ? input : Tensor(), input.requires_grad() ? weight : Tensor()};
  return record_plain("conv2d", out, {input, weight, bias}, saved, [args](const Backward& pass) {
    Tensors gradients = convolution_gradients(pass, args);
    gradients.push_back(pass.needs(2) ? sum_as(pass.grad(), {0, 2, 3}, wide(pass.grad().dtype())) : Tensor());
    return gradients;
  });
}

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv1dOptions& options) {
  FG_OP;
  check_floating("conv1d", x);
  check_floating("conv1d", weight);
  const auto [stride, padding, dilation, groups, causal] = options;
  check((x.dim() == 2 || x.dim() == 3) && weight.dim() == 3 && groups > 0 && weight.size(0) % groups == 0 &&
            x.size(-2) == weight.size(1) * groups,
        "conv1d: the input {} does not fit the weight {} in {} groups", x.shape(), weight.shape(), groups);
  check(stride > 0 && dilation > 0 && padding >= 0 && (!causal || padding == 0),
        "conv1d: needs a positive stride and dilation, and no padding that is negative or beside causal: {}, {}, {}",
        stride, dilation, padding);
  const int64_t reach = dilation * (weight.size(2) - 1);
  const Tensor input = causal ? pad(x, {reach, 0}) : x;
  check(reach >= 0 && reach < input.size(-1) + 2 * padding, "conv1d: the weight {} is longer than the input {}",
        weight.shape(), x.shape());
  return squeeze(
      conv2d(unsqueeze(input, -2), unsqueeze(weight, 2), bias, {{1, stride}, {0, padding}, {1, dilation}, groups}), -2);
}

Tensor max_pool2d(const Tensor& x, Size2d window, const Pool2dOptions& options) {
  FG_OP;
  const Sliding sliding = pooling("max_pool2d", x, window, options);
  const Tensor images = contiguous(x);
  const Tensor positions = allocate(slid(x.shape(), sliding), int64, x.device());
  if (!pool_at_once(PoolArgs::largest_position, images, positions, sliding)) {
    return max(flatten(windows(x, sliding, -HUGE_VAL), -2), -1).values;
  }
  return reshape(gather(flatten(images, -2), -1, flatten(positions, -2)), positions.shape());
}

Tensor avg_pool2d(const Tensor& x, Size2d window, const Pool2dOptions& options) {
  FG_OP;
  return window_means(x, pooling("avg_pool2d", x, window, options));
}

}  // namespace flashgrad
