// Pooling and interpolation, which treat each channel of an image separately. Interpolation and average pooling share
// one kernel: along each axis, an output is a weighted sum of consecutive inputs.
#include <cmath>

#include "indexing.h"
#include "reduction.h"
#include "sliding.h"
#include "support.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

using ResamplingAxes = std::array<Resampling, 2>;

void check_images(const char* op, const Tensor& x) {
  check_floating(op, x);
  check(x.dim() == 3 || x.dim() == 4, "{}: needs [batch, channels, height, width], not {}", op, x.shape());
  check(x.size(-2) > 0 && x.size(-1) > 0, "{}: the images {} have no pixels", op, x.shape());
  check_image_size(op, x.shape());
}

Sliding pooling_window(const char* op, const Tensor& x, Size2d window, const Pool2dOptions& options) {
  check_images(op, x);
  const Sliding sliding = checked_sliding(op, window, options.stride.value_or(window), options.padding);
  check(2 * options.padding.height <= window.height && 2 * options.padding.width <= window.width,
        "{}: the padding {} is more than half the window {}", op, as_shape(options.padding), as_shape(window));
  return sliding;
}

/// A window that covers the whole image is a plain reduction, which can split one plane among threads.
bool covers_image(const Sliding& s, const Tensor& x) {
  return s.window == Sliding::Pair{x.size(-2), x.size(-1)} && s.padding == Sliding::Pair{};
}

Tensor image_means(const Tensor& x) { return to(mean(x, {-2, -1}, true), x.dtype()); }

View planes_of(const Tensor& x) { return view_as(x, {x.shape().sub(0, x.dim() - 2).numel(), x.size(-2), x.size(-1)}); }

/// Its gradient is its transpose.
Tensor resample(const char* op, const Tensor& x, const ResamplingAxes& axes, bool transposed = false) {
  const auto size = [&](int axis) { return transposed ? axes[axis].inputs : axes[axis].outputs; };
  const Shape shape = spliced(x.shape(), x.dim() - 2, x.dim(), {size(0), size(1)});
  check_image_size(op, shape);
  const Tensor in = dense(x), out = allocate(shape, x.dtype(), x.device());
  if (out.numel() > 0) backend(x.device()).resample({planes_of(out), planes_of(in), axes, transposed});
  return record_plain(op, out, {x}, {},
                      [=](const Backward& pass) { return Tensors{resample(op, pass.grad(), axes, !transposed)}; });
}

/// A `factor` of 0 means that the size was given.
Resampling interpolation_axis(int64_t inputs, int64_t outputs, double factor, const InterpolateOptions& options) {
  const auto ratio = [](int64_t a, int64_t b) { return b > 0 ? static_cast<double>(a) / static_cast<double>(b) : 0; };
  const bool is_nearest = options.mode == Interpolation::nearest;
  // As in PyTorch, the factor's fraction is ignored on an axis that keeps its size, or that `nearest` doubles.
  if (outputs == inputs) return {Resampling::nearest, inputs, outputs};
  const double scale = factor == 0 || (is_nearest && outputs == 2 * inputs) ? ratio(inputs, outputs) : 1 / factor;
  if (is_nearest) return {Resampling::nearest, inputs, outputs, scale};
  if (options.align_corners) return {Resampling::linear, inputs, outputs, ratio(inputs - 1, outputs - 1)};
  return {Resampling::linear, inputs, outputs, scale, (scale - 1) / 2};
}

Tensor max_pool_gradient(const Tensor& grad, const Tensor& positions, const Shape& shape, const Sliding& sliding) {
  const Tensor terms = dense(grad), dx = allocate(shape, grad.dtype(), grad.device());
  if (dx.numel() > 0) {
    backend(dx.device()).max_pool_backward({planes_of(dx), planes_of(terms), planes_of(positions), sliding});
  }
  return record_plain("max_pool2d_backward", dx, {grad}, {positions}, [](const Backward& pass) {
    return Tensors{reshape(gather(flatten(pass.grad(), -2), -1, flatten(pass.saved(0), -2)), pass.saved(0).shape())};
  });
}

}  // namespace

Tensor max_pool2d(const Tensor& x, Size2d window, const Pool2dOptions& options) {
  FG_OP;
  constexpr const char* op = "max_pool2d";
  const Sliding sliding = pooling_window(op, x, window, options);
  const Shape shape = sliding_output_shape(op, x.shape(), sliding);
  if (covers_image(sliding, x)) return reshape(max(flatten(x, -2), -1).values, shape);
  const Tensor images = dense(x);
  const Tensor out = allocate(shape, x.dtype(), x.device()), positions = allocate(shape, int32, x.device());
  if (out.numel() > 0) backend(x.device()).max_pool({planes_of(images), planes_of(out), planes_of(positions), sliding});
  return record_plain(op, out, {x}, {positions}, [sliding, x_shape = x.shape()](const Backward& pass) {
    return Tensors{max_pool_gradient(pass.grad(), pass.saved(0), x_shape, sliding)};
  });
}

Tensor avg_pool2d(const Tensor& x, Size2d window, const Pool2dOptions& options) {
  FG_OP;
  constexpr const char* op = "avg_pool2d";
  const Sliding s = pooling_window(op, x, window, options);
  const Shape shape = sliding_output_shape(op, x.shape(), s);
  if (covers_image(s, x)) return image_means(x);
  const auto along = [&](int axis) {
    return Resampling{.rule = Resampling::window_mean,
                      .inputs = x.size(axis - 2),
                      .outputs = shape[x.dim() - 2 + axis],
                      .window = s.window[axis],
                      .stride = s.stride[axis],
                      .padding = s.padding[axis]};
  };
  return resample(op, x, {along(0), along(1)});
}

Tensor adaptive_avg_pool2d(const Tensor& x, Size2d size) {
  FG_OP;
  constexpr const char* op = "adaptive_avg_pool2d";
  check_images(op, x);
  check(size.height > 0 && size.width > 0, "{}: the size must be positive, not {}", op, as_shape(size));
  if (size.height == 1 && size.width == 1) return image_means(x);
  return resample(op, x,
                  {Resampling{Resampling::adaptive_mean, x.size(-2), size.height},
                   Resampling{Resampling::adaptive_mean, x.size(-1), size.width}});
}

Tensor interpolate(const Tensor& x, const InterpolateOptions& options) {
  FG_OP;
  constexpr const char* op = "interpolate";
  check_floating(op, x);
  // PyTorch reads three dimensions as a batch of sequences, so they must not pass for one image.
  check(x.dim() == 4, "{}: needs [batch, channels, height, width], not {}", op, x.shape());
  check_images(op, x);
  const Scale2d factor = options.scale_factor;
  const bool has_size = options.size.height != 0 || options.size.width != 0;
  check(has_size != (factor.height != 0 || factor.width != 0), "{}: needs a size or a scale_factor, and not both", op);
  check(options.mode == Interpolation::bilinear || !options.align_corners,
        "{}: align_corners needs the mode Interpolation::bilinear", op);
  const auto scaled = [&](int dim, double by) {
    const double size = std::floor(static_cast<double>(x.size(dim)) * by);
    check(size >= 1 && size < 1e18, "{}: the scale_factor {} gives the images {} a side of {}", op, by, x.shape(),
          size);
    return static_cast<int64_t>(size);
  };
  const Size2d size = has_size ? options.size : Size2d(scaled(2, factor.height), scaled(3, factor.width));
  check(size.height > 0 && size.width > 0, "{}: the size must be positive, not {}", op, as_shape(size));
  return resample(op, x,
                  {interpolation_axis(x.size(2), size.height, factor.height, options),
                   interpolation_axis(x.size(3), size.width, factor.width, options)});
}

}  // namespace flashgrad
