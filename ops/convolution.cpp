// A convolution is linear in its input and in its weight, so it and its two gradients are each other's gradients. That
// gives `conv_transpose2d` and every higher order. oneDNN runs each on the CPU. On a GPU, and where oneDNN does not
// support a case, each is a matmul with the columns from `im2col`, and `col2im` sums the input's gradient without
// atomics. For a 3 x 3 filter the columns are nine times the input's size, so backward recomputes them.
#include "convolution.h"

#include "joining.h"
#include "matmul_support.h"
#include "sliding.h"
#include "support.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

/// Images and their gradients have the matmuls' dtype. A weight may be wider.
struct Convolution {
  Shape x_shape, weight_shape, out_shape;
  Sliding sliding;
  int64_t groups;

  Tensor output(const Tensor& x, const Tensor& weight, const Tensor& bias = {}) const {
    const Tensor out = output_values(dense(x), dense(values_as(weight, x.dtype())), bias);
    return record_plain("conv2d", out, {x, weight, bias}, factors(x, weight), [*this](const Backward& pass) {
      const Tensor grad = contiguous(pass.grad());
      return Tensors{pass.needs(0) ? input_gradient(grad, pass.saved(1)) : Tensor(),
                     pass.needs(1) ? weight_gradient(pass.saved(0), grad) : Tensor(),
                     pass.needs(2) ? bias_gradient(grad) : Tensor()};
    });
  }

  /// With a bias, as a transposed convolution has.
  Tensor input_gradient(const Tensor& dout, const Tensor& weight, const Tensor& bias = {}) const {
    const Tensor dx = input_gradient_values(dense(dout), dense(values_as(weight, dout.dtype())));
    if (bias.defined()) add_bias(dx, dx, bias);
    const auto backward = [*this](const Backward& pass) {
      const Tensor grad = contiguous(pass.grad());
      return Tensors{pass.needs(0) ? output(grad, pass.saved(1)) : Tensor(),
                     pass.needs(1) ? weight_gradient(grad, pass.saved(0)) : Tensor(),
                     pass.needs(2) ? bias_gradient(grad) : Tensor()};
    };
    return record_plain("conv_transpose2d", dx, {dout, weight, bias}, factors(dout, weight), backward);
  }

  /// In at least float32.
  Tensor weight_gradient(const Tensor& x, const Tensor& dout) const {
    const Tensor dweight = weight_gradient_values(dense(x), dense(dout));
    return record_plain("conv2d_backward", dweight, {x, dout}, factors(x, dout), [*this](const Backward& pass) {
      return Tensors{pass.needs(0) ? input_gradient(pass.saved(1), pass.grad()) : Tensor(),
                     pass.needs(1) ? output(pass.saved(0), pass.grad()) : Tensor()};
    });
  }

 private:
  /// Each one's gradient needs only the other.
  static Tensors factors(const Tensor& a, const Tensor& b) {
    return {b.requires_grad() ? a : Tensor(), a.requires_grad() ? b : Tensor()};
  }
  static Tensor bias_gradient(const Tensor& grad) { return sum_as(grad, {0, 2, 3}, wide(grad.dtype())); }
  static void add_bias(const Tensor& to, const Tensor& images, const Tensor& bias) {
    add_values(to, images, reshape(alias(bias), {bias.size(0), 1, 1}));
  }

  Tensor output_values(const Tensor& x, const Tensor& weight, const Tensor& bias) const {
    Tensor out = allocate(out_shape, x.dtype(), x.device());
    if (run_native(ConvolutionArgs::output, x, weight, out, bias)) return out;
    const bool by_image = suits_matmul_by_image();
    Tensor result = by_image ? out : allocate_channels_first(out_shape, x);
    if (is_empty()) {
      fill_values(result, 0);
    } else {
      matmul_into(matrices(result, by_image), filters(weight, by_image), matrices(columns(x, by_image), by_image));
    }
    if (bias.defined()) {
      add_bias(out, result, bias);
    } else if (!by_image) {
      copy_values(out, result);
    }
    return out;
  }

  Tensor input_gradient_values(const Tensor& dout, const Tensor& weight) const {
    Tensor dx = allocate(x_shape, dout.dtype(), dout.device());
    if (is_empty()) return fill_values(dx, 0), dx;
    if (run_native(ConvolutionArgs::input_gradient, dx, weight, dout)) return dx;
    const bool by_image = suits_matmul_by_image();
    const Tensor terms = by_image && is_pointwise() ? dx : allocate_columns(dout, by_image);
    matmul_into(matrices(terms, by_image), transpose(filters(weight, by_image)), matrices(dout, by_image));
    if (!terms.is(dx)) backend(dx.device()).col2im({view_of(dx), view_of(terms), sliding});
    return dx;
  }

  Tensor weight_gradient_values(const Tensor& x, const Tensor& dout) const {
    Tensor dweight = allocate(weight_shape, wide(x.dtype()), x.device());
    if (is_empty()) return fill_values(dweight, 0), dweight;
    if (run_native(ConvolutionArgs::weight_gradient, x, dweight, dout)) return dweight;
    // Per-image gradients pay off only if they are smaller than the reordered copy of `dout` that they avoid.
    const bool by_image = suits_matmul_by_image() && positions() >= 2 * weight_shape.sub(1, 4).numel();
    const Tensor terms =
        by_image ? allocate(appended({x_shape[0]}, weight_shape), dweight.dtype(), x.device()) : dweight;
    matmul_into(terms, matrices(dout, by_image), transpose(matrices(columns(x, by_image), by_image)));
    return by_image ? sum_as(terms, 0, terms.dtype()) : dweight;
  }

  /// Runs the device's convolution kernel, if it has one for this case, and returns whether it did.
  bool run_native(ConvolutionArgs::Target target, const Tensor& x, const Tensor& weight, const Tensor& out,
                  const Tensor& bias = {}) const {
    // Only the CPU has one, and taking the views would allocate the target's memory early.
    if (x.device() != Device::cpu || is_empty()) return false;
    const Tensor offsets = dense(bias, wide(x.dtype()));
    return backend(x.device())
        .convolution({target, view_of(x), view_of(weight), view_of(out), view_of(offsets), sliding, groups});
  }

  bool is_empty() const { return x_shape.numel() == 0 || out_shape.numel() == 0; }
  int64_t positions() const { return out_shape[2] * out_shape[3]; }
  /// Whether `im2col` would be the identity.
  bool is_pointwise() const {
    return sliding.taps() == 1 && sliding.padding == Sliding::Pair{} && sliding.stride == Sliding::Pair{1, 1} &&
           x_shape.sub(2, 4) == out_shape.sub(2, 4);
  }
  /// One matmul per image needs no change of layout, but tensor cores need its rows long and aligned. Otherwise each
  /// group takes one matmul over the whole batch, in a layout with the channels first.
  bool suits_matmul_by_image() const { return groups == 1 && positions() >= 64 && positions() % 8 == 0; }

  static Tensor allocate_channels_first(const Shape& shape, const Tensor& like) {
    return transpose(allocate({shape[1], shape[0], shape[2], shape[3]}, like.dtype(), like.device()), 0, 1);
  }
  Tensor allocate_columns(const Tensor& like, bool by_image) const {
    const Shape shape = spliced(out_shape, 1, 2, {x_shape[1] * sliding.taps()});
    return by_image ? allocate(shape, like.dtype(), like.device()) : allocate_channels_first(shape, like);
  }
  Tensor columns(const Tensor& x, bool by_image) const {
    if (is_pointwise()) return x;
    Tensor columns = allocate_columns(x, by_image);
    backend(x.device()).im2col({view_of(x), view_of(columns), sliding});
    return columns;
  }

  /// Images or columns as [batch, channels, positions], or else as [groups, channels / groups, batch * positions],
  /// which is a copy unless the channels come first.
  Tensor matrices(const Tensor& images, bool by_image) const {
    if (by_image) return flatten(alias(images), 2);
    return reshape(contiguous(transpose(alias(images), 0, 1)), {groups, images.size(1) / groups, -1});
  }
  Tensor filters(const Tensor& weight, bool by_image) const {
    const Tensor of_groups = reshape(alias(weight), {groups, weight_shape[0] / groups, -1});
    return by_image ? expand(of_groups, {x_shape[0], -1, -1}) : of_groups;
  }
};

/// Checks all but the sizes of x and the weight.
void check_filter(const char* op, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  check_floating(op, x);
  check_floating(op, weight);
  if (bias.defined()) check_floating(op, bias);
  check_same_device(op, {x, weight, bias});
  check(autocast_dtype(x) == autocast_dtype(weight), "{}: the dtypes differ: the input is {}, and the weight {}", op,
        x.dtype(), weight.dtype());
}

void check_bias(const char* op, const Tensor& bias, const Tensor& weight, int64_t channels) {
  if (!bias.defined()) return;
  check(bias.shape() == Shape{channels}, "{}: the bias {} does not fit the {} channels that the weight {} gives", op,
        bias.shape(), channels, weight.shape());
}

}  // namespace

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv2dOptions& options) {
  FG_OP;
  constexpr const char* op = "conv2d";
  check_filter(op, x, weight, bias);
  if (x.dim() == 3) return squeeze(conv2d(unsqueeze(x, 0), weight, bias, options), 0);
  const auto [stride, padding, dilation, groups] = options;
  check(x.dim() == 4 && weight.dim() == 4 && groups > 0 && weight.size(0) % groups == 0 &&
            x.size(1) == weight.size(1) * groups,
        "{}: the input {} does not fit the weight {} in {} groups", op, x.shape(), weight.shape(), groups);
  check_bias(op, bias, weight, weight.size(0));
  const Sliding sliding = checked_sliding(op, {weight.size(2), weight.size(3)}, stride, padding, dilation);
  const Shape out_shape = spliced(sliding_output_shape(op, x.shape(), sliding), 1, 2, {weight.size(0)});
  return Convolution{x.shape(), weight.shape(), out_shape, sliding, groups}.output(contiguous(to(x, autocast_dtype(x))),
                                                                                   weight, bias);
}

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTranspose2dOptions& options) {
  FG_OP;
  constexpr const char* op = "conv_transpose2d";
  check_filter(op, x, weight, bias);
  if (x.dim() == 3) return squeeze(conv_transpose2d(unsqueeze(x, 0), weight, bias, options), 0);
  const auto [stride, padding, output_padding, groups, dilation] = options;
  check(x.dim() == 4 && weight.dim() == 4 && groups > 0 && x.size(1) == weight.size(0) && x.size(1) % groups == 0,
        "{}: the input {} does not fit the weight {} in {} groups; a weight is [in, out / groups, height, width]", op,
        x.shape(), weight.shape(), groups);
  Shape shape = spliced(x.shape(), 1, 2, {weight.size(1) * groups});
  check_bias(op, bias, weight, shape[1]);
  const Sliding s = checked_sliding(op, {weight.size(2), weight.size(3)}, stride, padding, dilation);
  const Shape extra = as_shape(output_padding);
  for (const int axis : {0, 1}) {
    check(extra[axis] >= 0 && extra[axis] < std::max(s.stride[axis], s.dilation[axis]),
          "{}: the output padding {} must be less than the stride {} or the dilation {}, and not negative", op, extra,
          as_shape(stride), as_shape(dilation));
    shape[2 + axis] = (x.size(2 + axis) - 1) * s.stride[axis] + s.span(axis) - 2 * s.padding[axis] + extra[axis];
    check(x.size(2 + axis) > 0 && shape[2 + axis] > 0,
          "{}: the input {}, the weight {} and the padding {} leave no pixels", op, x.shape(), weight.shape(),
          as_shape(padding));
  }
  for (const Shape& images : {x.shape(), shape}) check_image_size(op, images);
  return Convolution{shape, weight.shape(), x.shape(), s, groups}.input_gradient(contiguous(to(x, autocast_dtype(x))),
                                                                                 weight, bias);
}

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv1dOptions& options) {
  FG_OP;
  check_filter("conv1d", x, weight, bias);
  const auto [stride, padding, dilation, groups, causal] = options;
  check((x.dim() == 2 || x.dim() == 3) && weight.dim() == 3 && groups > 0 && weight.size(0) % groups == 0 &&
            x.size(-2) == weight.size(1) * groups,
        "conv1d: the input {} does not fit the weight {} in {} groups", x.shape(), weight.shape(), groups);
  check(stride > 0 && dilation > 0 && padding >= 0 && (!causal || padding == 0),
        "conv1d: needs a positive stride and dilation, and a padding of at least 0 (exactly 0 if causal): {}, {}, {}",
        stride, dilation, padding);
  check_bias("conv1d", bias, weight, weight.size(0));
  const int64_t reach = dilation * (weight.size(2) - 1);
  const Tensor input = causal ? pad(x, {reach, 0}) : x;
  check(reach >= 0 && reach < input.size(-1) + 2 * padding, "conv1d: the weight {} is longer than the input {}",
        weight.shape(), x.shape());
  return squeeze(
      conv2d(unsqueeze(input, -2), unsqueeze(weight, 2), bias, {{1, stride}, {0, padding}, {1, dilation}, groups}), -2);
}

}  // namespace flashgrad
