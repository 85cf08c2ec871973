#include "joining.h"

#include <numeric>

#include "creation.h"
#include "support.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

/// Views of consecutive parts of `x`, outside the graph.
Tensors parts_of(const Tensor& x, const std::vector<int64_t>& sizes, int dim) {
  Tensors parts;
  Shape shape = x.shape();
  int64_t start = 0;
  for (const int64_t size : sizes) {
    shape[dim] = size;
    parts.push_back(alias(x, shape, x.strides(), start * x.strides()[dim]));
    start += size;
  }
  return parts;
}

}  // namespace

Tensor cat(const Tensors& parts, Dim dim) {
  FG_OP;
  check(!parts.empty(), "cat: needs at least one tensor");
  const Tensor& first = parts.front();
  check(first.dim() > 0, "cat: tensors with no dimensions cannot be joined; use stack");
  const int at = wrap_dim("cat", dim, first.dim());
  Shape shape = first.shape();
  DType dtype = first.dtype();
  std::vector<int64_t> sizes;
  for (const Tensor& part : parts) {
    check_same_device("cat", {first, part});
    shape[at] = part.shape()[at];
    check(part.shape() == shape, "cat: {} and {} differ outside dimension {}", first.shape(), part.shape(), dim);
    sizes.push_back(shape[at]);
    dtype = promote(dtype, part.dtype());
  }
  shape[at] = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});

  const Tensor out = allocate(shape, dtype, first.device());
  const Tensors places = parts_of(out, sizes, at);
  for (size_t i = 0; i < parts.size(); ++i) copy_values(places[i], parts[i]);
  return record_plain("cat", out, parts, {},
                      [sizes, at](const Backward& pass) { return split(pass.grad(), sizes, at); });
}

Tensor stack(const Tensors& parts, Dim dim) {
  FG_OP;
  check(!parts.empty(), "stack: needs at least one tensor");
  const int at = wrap_dim("stack", dim, parts.front().dim() + 1);
  Tensors lifted;
  for (const Tensor& part : parts) {
    check(part.shape() == parts.front().shape(), "stack: the shapes differ: {} and {}", parts.front().shape(),
          part.shape());
    lifted.push_back(unsqueeze(part, at));
  }
  return cat(lifted, at);
}

Tensors split(const Tensor& x, const std::vector<int64_t>& sizes, Dim dim) {
  FG_OP;
  const int at = existing_dim("split", x, dim);
  int64_t rest = x.shape()[at];
  for (const int64_t size : sizes) {
    check(size >= 0 && size <= rest, "split: a part of size {} does not fit what is left of dimension {} of {}", size,
          dim, x.shape());
    rest -= size;
  }
  check(rest == 0, "split: the sizes leave {} of dimension {} of {}", rest, dim, x.shape());

  const auto backward = [sizes, at, shape = x.shape(), options = like(x)](const Backward& pass) {
    Tensors grads;
    for (size_t i = 0; i < sizes.size(); ++i) {
      const Tensor& grad = pass.grad(static_cast<int>(i));
      grads.push_back(grad.defined() ? grad : expand(zeros({}, options), spliced(shape, at, at + 1, {sizes[i]})));
    }
    return Tensors{cat(grads, at)};
  };
  return record_outputs(parts_of(x, sizes, at), {"split", {x}, {}, backward, true});
}

Tensors split(const Tensor& x, int64_t size, Dim dim) {
  FG_OP;
  check(size > 0, "split: the size must be positive, not {}", size);
  const int64_t whole = x.shape()[existing_dim("split", x, dim)];
  std::vector<int64_t> sizes(whole / size, size);
  if (whole % size != 0 || whole == 0) sizes.push_back(whole % size);
  return split(x, sizes, dim);
}

Tensors chunk(const Tensor& x, int64_t chunks, Dim dim) {
  FG_OP;
  check(chunks > 0, "chunk: the number of chunks must be positive, not {}", chunks);
  const int64_t whole = x.shape()[existing_dim("chunk", x, dim)];
  return whole == 0 ? split(x, std::vector<int64_t>(chunks, 0), dim) : split(x, (whole - 1) / chunks + 1, dim);
}

Tensors unbind(const Tensor& x, Dim dim) {
  FG_OP;
  Tensors parts = split(x, std::vector<int64_t>(x.shape()[existing_dim("unbind", x, dim)], 1), dim);
  for (Tensor& part : parts) part = squeeze(part, dim);
  return parts;
}

Tensor pad(const Tensor& x, const std::vector<int64_t>& amounts, Number value) {
  FG_OP;
  const auto padded_dims = static_cast<int>(amounts.size() / 2);
  check(amounts.size() % 2 == 0 && padded_dims <= x.dim(),
        "pad: needs two amounts for each of at most {} dimensions, not {} amounts", x.dim(), amounts.size());
  Tensor kept = x;
  Shape shape = x.shape();
  Shape starts = Shape::filled(x.dim(), 0);
  for (size_t i = 0; i < amounts.size(); i += 2) {
    const int d = x.dim() - 1 - static_cast<int>(i / 2);
    const int64_t cut_before = std::max<int64_t>(-amounts[i], 0);
    const int64_t length = shape[d] - cut_before - std::max<int64_t>(-amounts[i + 1], 0);
    check(length >= 0, "pad: {} and {} cut more than dimension {} of {} has", amounts[i], amounts[i + 1], d, x.shape());
    if (length != shape[d]) kept = narrow(kept, d, cut_before, length);
    starts[d] = std::max<int64_t>(amounts[i], 0);
    shape[d] += amounts[i] + amounts[i + 1];
  }

  const auto middle = [starts, sizes = kept.shape()](Tensor whole) {
    for (int d = 0; d < sizes.size(); ++d) whole = narrow(whole, d, starts[d], sizes[d]);
    return whole;
  };
  check_holds("pad", x.dtype(), value);
  const Tensor out = allocate(shape, x.dtype(), x.device());
  // Along one dimension it is a `cat`, and fuses as that does. Around an image, one fill is quicker than four.
  Shape grown;
  for (int d = 0; d < x.dim(); ++d) {
    if (shape[d] != kept.shape()[d]) grown.push_back(d);
  }
  const int along = grown.size() == 1 ? static_cast<int>(grown[0]) : -1;
  along >= 0 ? fill_around(out, along, starts[along], kept.shape()[along], value) : fill_values(out, value);
  copy_values(middle(out), kept);
  return record_plain("pad", out, {kept}, {}, [middle](const Backward& pass) { return Tensors{middle(pass.grad())}; });
}

Tensor repeat(const Tensor& x, const Shape& repeats) {
  FG_OP;
  const bool negative = std::any_of(repeats.begin(), repeats.end(), [](int64_t count) { return count < 0; });
  check(repeats.size() >= x.dim() && !negative, "repeat: {} is not a count for each dimension of {}", repeats,
        x.shape());
  Tensor out = clone(x);
  while (out.dim() < repeats.size()) out = unsqueeze(out, 0);
  for (int d = 0; d < repeats.size(); ++d) {
    Shape shape = out.shape();
    shape.insert(d, repeats[d]);
    out = contiguous(flatten(expand(unsqueeze(out, d), shape), d, d + 1));
  }
  return out;
}

Tensor repeat_interleave(const Tensor& x, int64_t repeats, Dim dim) {
  FG_OP;
  check(repeats >= 0 && x.dim() > 0, "repeat_interleave: cannot repeat {} {} times", x.shape(), repeats);
  const int at = wrap_dim("repeat_interleave", dim, x.dim());
  Shape shape = x.shape();
  shape.insert(at + 1, repeats);
  return flatten(clone(expand(unsqueeze(x, at + 1), shape)), at, at + 1);
}

}  // namespace flashgrad
