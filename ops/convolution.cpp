// Windows are views, so these ops and all their gradients come from `unfold`, `matmul` and reductions.
#include "convolution.h"

#include <cmath>

#include "arithmetic.h"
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

/// [..., height, width] becomes [..., out height, out width, window height, window width].
Tensor windows(const char* op, const Tensor& x, Size2d window, const Conv2dOptions& options, double padding_value) {
  check_floating(op, x);
  check(x.dim() == 3 || x.dim() == 4, "{}: needs [batch, channels, height, width], not {}", op, x.shape());
  const auto [stride, padding, dilation, groups] = options;
  check(least(window) > 0 && least(stride) > 0 && least(dilation) > 0 && least(padding) >= 0,
        "{}: the window {}, stride {} and dilation {} must be positive, and the padding {} not negative", op,
        pair(window), pair(stride), pair(dilation), pair(padding));
  const Size2d span = {(window.height - 1) * dilation.height + 1, (window.width - 1) * dilation.width + 1};
  check(span.height <= x.size(-2) + 2 * padding.height && span.width <= x.size(-1) + 2 * padding.width,
        "{}: a window that spans {} does not fit {} with padding {}", op, pair(span), x.shape(), pair(padding));

  const bool padded = padding.height > 0 || padding.width > 0;
  Tensor out = padded ? pad(x, {padding.width, padding.width, padding.height, padding.height}, padding_value) : x;
  out = slice(unfold(out, x.dim() - 2, span.height, stride.height), -1, 0, to_end, dilation.height);
  return slice(unfold(out, x.dim() - 1, span.width, stride.width), -1, 0, to_end, dilation.width);
}

/// Each window's elements along the last dimension.
Tensor pooling_windows(const char* op, const Tensor& x, Size2d window, const Pool2dOptions& options,
                       double padding_value) {
  check(2 * options.padding.height <= window.height && 2 * options.padding.width <= window.width,
        "{}: the padding {} is more than half the window {}", op, pair(options.padding), pair(window));
  return flatten(windows(op, x, window, {options.stride.value_or(window), options.padding}, padding_value), -2);
}

}  // namespace

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv2dOptions& options) {
  check_floating("conv2d", x);
  check_floating("conv2d", weight);
  if (x.dim() == 3) return squeeze(conv2d(unsqueeze(x, 0), weight, bias, options), 0);
  check_same_device("conv2d", {x, weight, bias});
  check(autocast_dtype(x) == autocast_dtype(weight), "conv2d: the dtypes differ: {} and {}", x.dtype(), weight.dtype());
  const int64_t groups = options.groups;
  check(x.dim() == 4 && weight.dim() == 4 && groups > 0 && weight.size(0) % groups == 0 &&
            x.size(1) == weight.size(1) * groups,
        "conv2d: the input {} does not fit the weight {} in {} groups", x.shape(), weight.shape(), groups);
  const int64_t channels = weight.size(0);
  if (bias.defined())
    check(bias.shape() == Shape{channels}, "conv2d: the bias {} does not fit the weight {}", bias.shape(),
          weight.shape());

  const Tensor patches = windows("conv2d", to(x, autocast_dtype(x)), {weight.size(2), weight.size(3)}, options, 0);
  const Shape grid = {x.size(0), patches.size(2), patches.size(3)};
  const int64_t patch_size = weight.shape().sub(1, 4).numel();
  const Tensor columns = reshape(permute(patches, {1, 4, 5, 0, 2, 3}), {groups, patch_size, grid.numel()});
  Tensor out = matmul(reshape(weight, {groups, channels / groups, patch_size}), columns);
  out = reshape(out, {channels, grid[0], grid[1], grid[2]});
  if (bias.defined()) out = out + reshape(to(bias, out.dtype()), {channels, 1, 1, 1});
  return contiguous(transpose(out, 0, 1));
}

Tensor max_pool2d(const Tensor& x, Size2d window, const Pool2dOptions& options) {
  return max(pooling_windows("max_pool2d", x, window, options, -HUGE_VAL), -1).values;
}

Tensor avg_pool2d(const Tensor& x, Size2d window, const Pool2dOptions& options) {
  return mean(pooling_windows("avg_pool2d", x, window, options, 0), -1);
}

}  // namespace flashgrad
