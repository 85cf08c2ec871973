#include "views.h"

#include "../autograd/graph.h"
#include "creation.h"
#include "elementwise.h"

namespace flashgrad {

using namespace detail;

namespace {

Tensor copied(const char* op, const Tensor& x, DType dtype, Device device) {
  return record_plain(op, copy_of(x, dtype, device), {x}, {},
                      [from = x.device()](const Backward& pass) { return Tensors{to(pass.grad(), from)}; });
}

/// Strides that show `x`'s elements in the same order under `shape`, if there are any.
std::optional<Shape> strides_for(const Tensor& x, const Shape& shape) {
  if (x.is_contiguous()) return contiguous_strides(shape);
  Shape strides = Shape::filled(shape.size(), 1);
  int next = shape.size() - 1;
  for (int d = x.dim() - 1; d >= 0;) {
    // Dimensions that are contiguous with each other form a run, which whole new dimensions must cover exactly.
    int64_t run = 1;
    int64_t step = 0;
    for (; d >= 0 && (run == 1 || x.shape()[d] == 1 || x.strides()[d] == step * run); --d) {
      if (run == 1) step = x.strides()[d];
      run *= x.shape()[d];
    }
    int64_t covered = 1;
    for (; next >= 0 && covered < run; --next) {
      strides[next] = covered * step;
      covered *= shape[next];
    }
    if (covered != run) return std::nullopt;
  }
  return strides;
}

/// `count` elements, `step` apart from `start` on, along `dim`.
struct SliceRange {
  int dim;
  int64_t start;
  int64_t count;
  int64_t step;

  Tensor of(const Tensor& x) const {
    Shape shape = x.shape();
    Shape strides = x.strides();
    shape[dim] = count;
    if (count > 1) strides[dim] *= step;
    return alias(x, shape, strides, start * x.strides()[dim]);
  }
};

Tensor take_slice(const Tensor& x, const SliceRange& taken);

/// Zeros of `shape` with `values` in the slice. This and `take_slice` are each other's gradient.
Tensor place_slice(const Tensor& values, const Shape& shape, const SliceRange& taken) {
  const Tensor out = allocate(shape, values.dtype(), values.device());
  taken.step == 1 ? fill_around(out, taken.dim, taken.start, taken.count, 0) : fill_values(out, 0);
  copy_values(taken.of(out), values);
  return record_plain("slice_backward", out, {values}, {},
                      [taken](const Backward& pass) { return Tensors{take_slice(pass.grad(), taken)}; });
}

Tensor take_slice(const Tensor& x, const SliceRange& taken) {
  if (taken.count == x.shape()[taken.dim]) return reshape(x, x.shape());
  Tensor out = record_plain("slice", taken.of(x), {x}, {}, [taken, shape = x.shape()](const Backward& pass) {
    return Tensors{place_slice(pass.grad(), shape, taken)};
  });
  if (const auto& node = out.impl().node) {
    node->add_to = [taken](const Tensor& total, const Backward& pass) {
      const Tensor part = taken.of(total);
      add_values(part, part, pass.grad());
    };
  }
  return out;
}

/// The gradient of `unfold`: adds each window back where it came from.
Tensor fold(const Tensor& windows, const Shape& shape, int dim, int64_t step) {
  const int64_t size = windows.shape().back();
  const Tensor out = zeros(shape, {wide(windows.dtype()), windows.device()});
  const int rank = shape.size();
  for (int64_t i = 0; i < size; ++i) {
    const Tensor to = SliceRange{dim, i, windows.shape()[dim], step}.of(out);
    const Tensor from = alias(windows, to.shape(), windows.strides().sub(0, rank), i * windows.strides().back());
    run_formula(Formula::add, out.dtype(), to, {to, from});
  }
  return record_plain("unfold_backward", out, {windows}, {},
                      [=](const Backward& pass) { return Tensors{unfold(pass.grad(), dim, size, step)}; });
}

}  // namespace

Tensor to(const Tensor& x, DType dtype) {
  FG_OP;
  return x.dtype() == dtype ? x : copied("to", x, dtype, x.device());
}
Tensor to(const Tensor& x, Device device) {
  FG_OP;
  return x.device() == device ? x : copied("to", x, x.dtype(), device);
}
Tensor contiguous(const Tensor& x) {
  FG_OP;
  return x.is_contiguous() ? x : clone(x);
}
Tensor clone(const Tensor& x) {
  FG_OP;
  return copied("clone", x, x.dtype(), x.device());
}

Tensor reshape(const Tensor& x, const Shape& shape) {
  FG_OP;
  const Shape resolved = resolve_shape("reshape", shape, x.numel());
  const std::optional<Shape> strides = strides_for(x, resolved);
  Tensor out = strides ? alias(x, resolved, *strides) : alias(dense(x), resolved, contiguous_strides(resolved));
  return record_plain("reshape", std::move(out), {x}, {},
                      [from = x.shape()](const Backward& pass) { return Tensors{reshape(pass.grad(), from)}; });
}

Tensor flatten(const Tensor& x, Dim first, Dim last) {
  const int begin = wrap_dim("flatten", first, x.dim());
  const int end = std::min(wrap_dim("flatten", last, x.dim()) + 1, x.dim());
  check(begin < end || x.dim() == 0, "flatten: dimension {} comes after dimension {} in {}", first, last, x.shape());
  return reshape(x, spliced(x.shape(), begin, end, {x.shape().sub(begin, end).numel()}));
}

Tensor unflatten(const Tensor& x, Dim dim, const Shape& sizes) {
  const int at = existing_dim("unflatten", x, dim);
  return reshape(x, spliced(x.shape(), at, at + 1, resolve_shape("unflatten", sizes, x.shape()[at])));
}

Tensor unsqueeze(const Tensor& x, Dim dim) {
  Shape shape = x.shape();
  shape.insert(wrap_dim("unsqueeze", dim, x.dim() + 1), 1);
  return reshape(x, shape);
}

Tensor squeeze(const Tensor& x, const Dims& dims) {
  const auto chosen = chosen_dims("squeeze", dims, x.dim());
  Shape shape;
  for (int d = 0; d < x.dim(); ++d) {
    if (!chosen[d] || x.shape()[d] != 1) shape.push_back(x.shape()[d]);
  }
  return reshape(x, shape);
}

Tensor permute(const Tensor& x, const Dims& order) {
  check(order.list.size() == x.dim(), "permute: {} is not an order for the dimensions of {}", order.list, x.shape());
  chosen_dims("permute", order, x.dim());
  Shape shape = x.shape();
  Shape strides = x.strides();
  Shape inverse = order.list;
  for (int d = 0; d < x.dim(); ++d) {
    const int from = wrap_dim("permute", order.list[d], x.dim());
    shape[d] = x.shape()[from];
    strides[d] = x.strides()[from];
    inverse[from] = d;
  }
  return record_plain("permute", alias(x, shape, strides), {x}, {},
                      [inverse](const Backward& pass) { return Tensors{permute(pass.grad(), inverse)}; });
}

Tensor transpose(const Tensor& x, Dim first, Dim second) {
  Shape order;
  for (int d = 0; d < x.dim(); ++d) order.push_back(d);
  std::swap(order[wrap_dim("transpose", first, x.dim())], order[wrap_dim("transpose", second, x.dim())]);
  return permute(x, order);
}

Tensor expand(const Tensor& x, const Shape& shape) {
  FG_OP;
  const int added = shape.size() - x.dim();
  Shape resolved = shape;
  bool fits = added >= 0;
  for (int d = 0; d < shape.size() && fits; ++d) {
    const int64_t own = d >= added ? x.shape()[d - added] : 1;
    if (shape[d] == -1 && d >= added) resolved[d] = own;
    fits = resolved[d] >= 0 && (own == 1 || own == resolved[d]);
  }
  int64_t count = 1;
  for (const int64_t size : resolved) fits = fits && !__builtin_mul_overflow(count, size, &count);
  check(fits, "expand: cannot expand {} to {}", x.shape(), shape);
  return record_plain("expand", alias(x, resolved, broadcast_strides(x, resolved)), {x}, {},
                      [from = x.shape()](const Backward& pass) { return Tensors{sum_to(pass.grad(), from)}; });
}

Tensor slice(const Tensor& x, Dim dim, int64_t start, int64_t end, int64_t step) {
  const int at = existing_dim("slice", x, dim);
  check(step > 0, "slice: the step must be positive, not {}; use flip to reverse", step);
  const int64_t size = x.shape()[at];
  const auto bound = [size](int64_t index) { return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size); };
  const int64_t length = bound(end) - bound(start);
  return take_slice(x, {at, bound(start), length > 0 ? (length - 1) / step + 1 : 0, step});
}

Tensor narrow(const Tensor& x, Dim dim, int64_t start, int64_t length) {
  const int at = existing_dim("narrow", x, dim);
  const int64_t size = x.shape()[at];
  const int64_t first = start < 0 ? start + size : start;
  check(first >= 0 && length >= 0 && length <= size - first,
        "narrow: {} elements from {} on do not fit dimension {} of {}", length, start, dim, x.shape());
  return take_slice(x, {at, first, length, 1});
}

Tensor select(const Tensor& x, Dim dim, int64_t index) {
  const int64_t size = x.shape()[existing_dim("select", x, dim)];
  check(index >= -size && index < size, "select: index {} is out of range for dimension {} of {}", index, dim,
        x.shape());
  return squeeze(narrow(x, dim, index, 1), dim);
}

Tensor unfold(const Tensor& x, Dim dim, int64_t size, int64_t step) {
  FG_OP;
  const int at = existing_dim("unfold", x, dim);
  check(size > 0 && step > 0 && size <= x.shape()[at],
        "unfold: windows of {} in steps of {} do not fit dimension {} of {}", size, step, dim, x.shape());
  const Tensor starts = SliceRange{at, 0, (x.shape()[at] - size) / step + 1, step}.of(x);
  const Tensor windows = alias(x, appended(starts.shape(), {size}), appended(starts.strides(), {x.strides()[at]}));
  return record_plain("unfold", windows, {x}, {}, [=, from = x.shape()](const Backward& pass) {
    return Tensors{fold(pass.grad(), from, at, step)};
  });
}

}  // namespace flashgrad
