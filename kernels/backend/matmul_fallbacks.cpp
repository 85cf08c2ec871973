#include "matmul_fallbacks.h"

#include <list>

namespace flashgrad::detail {

MatmulArgs fold_bias(Backend& kernels, MatmulArgs args) {
  if (!args.bias) return args;
  const View bias{args.bias.data, args.bias.dtype, args.out.shape, {0, 0, 1}};
  kernels.map({.formula = Formula::multiply_add,
               .compute = wide(args.out.dtype),
               .out = args.out,
               .inputs = {args.beta != 0 ? args.out : View(), View(), bias},
               .constants = {0, args.beta}});
  args.bias = {};
  args.beta = 1;
  return args;
}

void activate(Backend& kernels, const MatmulArgs& args) {
  const DType compute = wide(args.out.dtype);
  if (args.activated) kernels.map({args.activation, compute, args.activated, {args.out}});
  if (args.slope_at) kernels.map({args.activation, compute, args.out, {args.out, args.slope_at}});
}

void multiply_in_float32(Backend& kernels, Device device, const MatmulArgs& args) {
  std::list<Scratch> copies;
  const auto widened = [&](const View& view, bool read = true) {
    if (!is_half(view.dtype)) return view;
    // A matrix that is broadcast over the batch is copied once, and stays broadcast.
    const bool shared = view.strides[0] == 0;
    const View distinct = shared ? sliced(view, 0, 1) : view;
    View copy = copies.emplace_back(device, distinct.shape, float32).view;
    if (read) kernels.copy(copy, distinct);
    copy.shape[0] = view.shape[0];
    if (shared) copy.strides[0] = 0;
    return copy;
  };
  const View out = widened(args.out, args.beta != 0 && !args.addend);
  if (args.addend) kernels.copy(out, args.addend);
  kernels.matmul({out, widened(args.a), widened(args.b), args.alpha, args.beta, widened(args.bias)});
  if (is_half(args.out.dtype)) kernels.copy(args.out, out);
  activate(kernels, args);
}

}  // namespace flashgrad::detail
