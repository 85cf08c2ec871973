#include "support.h"

#include <cmath>
#include <ostream>

#include "../autograd/engine.h"
#include "../autograd/recomputation.h"
#include "../kernels/fusion/strides.h"
#include "../kernels/runtime/capture.h"
#include "reduction.h"
#include "views.h"

namespace flashgrad::detail {

Tensor record_plain(const char* name, Tensor output, Tensors inputs, Tensors saved,
                    std::function<Tensors(const Backward&)> backward) {
  return record(std::move(output), {name, std::move(inputs), std::move(saved), std::move(backward), true});
}

Tensors composed_gradients(const Backward& pass, const Tensors& inputs,
                           const std::function<Tensor(const Tensors&)>& composed) {
  const BackwardOptions options = {.grad_outputs = {pass.grad()}, .create_graph = grad_enabled()};
  const GradMode recording(true);
  // Each input gets its own view, so that their gradients stay separate even if one input depends on another.
  Tensors apart = inputs;
  Tensors wanted;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    if (!pass.needs(i)) continue;
    apart[i] = inputs[i].requires_grad() ? reshape(inputs[i], inputs[i].shape()) : alias(inputs[i]).set_requires_grad();
    wanted.push_back(apart[i]);
  }
  const Tensors found = wanted.empty() ? wanted : grad({composed(apart)}, wanted, options);
  Tensors gradients(inputs.size());
  for (int i = 0, next = 0; i < std::ssize(inputs); ++i) {
    if (pass.needs(i)) gradients[i] = found[next++];
  }
  return gradients;
}

Shape broadcast_shapes(const char* op, const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (int d = 0; d < shorter.size(); ++d) {
    int64_t& size = result[result.size() - shorter.size() + d];
    check(size == shorter[d] || size == 1 || shorter[d] == 1, "{}: the shapes do not broadcast: {} and {}", op, a, b);
    if (size == 1) size = shorter[d];
  }
  return result;
}

Tensor sum_to(const Tensor& grad, const Shape& shape) {
  if (grad.shape() == shape) return grad;
  const int added = grad.dim() - shape.size();
  Shape dims;
  for (int d = 0; d < grad.dim(); ++d) {
    if (grad.shape()[d] != 1 && (d < added || shape[d - added] == 1)) dims.push_back(d);
  }
  if (dims.empty()) return reshape(grad, shape);
  // Sums along the rows can join the kernel that makes the gradient, so they come first.
  const bool by_rows = dims.size() > 1 && dims.back() == grad.dim() - 1 && grad.shape().back() >= 32 &&
                       ReduceArgs::is_short_row(grad.shape().back(), grad.dtype());
  return reshape(sum_as(by_rows ? sum_as(grad, -1, wide(grad.dtype()), true) : grad, dims, sum_dtype(grad)), shape);
}

Shape resolve_shape(const char* op, const Shape& shape, int64_t count) {
  Shape resolved = shape;
  int64_t* open = nullptr;
  int64_t known = 1;
  bool fits = true;
  for (int64_t& size : resolved) {
    if (size == -1 && open == nullptr) {
      open = &size;
    } else {
      fits = fits && size >= 0 && !__builtin_mul_overflow(known, size, &known);
    }
  }
  fits = fits && (open != nullptr ? known > 0 && count % known == 0 : known == count);
  check(fits, "{}: the shape {} does not fit {} elements", op, shape, count);
  if (open != nullptr) *open = count / known;
  return resolved;
}

int existing_dim(const char* op, const Tensor& x, int dim) {
  check(x.dim() > 0, "{}: the tensor has no dimensions", op);
  return wrap_dim(op, dim, x.dim());
}

std::array<bool, Shape::max_rank> chosen_dims(const char* op, const Dims& dims, int rank) {
  std::array<bool, Shape::max_rank> chosen{};
  chosen.fill(dims.list.empty());
  for (const int64_t dim : dims.list) {
    bool& entry = chosen[wrap_dim(op, dim, rank)];
    check(!entry, "{}: dimension {} appears twice in {}", op, dim, dims.list);
    entry = true;
  }
  return chosen;
}

Shape around(const Shape& shape, int first, int last) {
  const int end = std::min(last, shape.size());
  return {shape.sub(0, first).numel(), shape.sub(first, end).numel(), shape.sub(end, shape.size()).numel()};
}

Shape spliced(const Shape& shape, int first, int last, const Shape& sizes) {
  Shape result = shape.sub(0, first);
  for (const Shape& part : {sizes, shape.sub(last, shape.size())}) {
    for (const int64_t size : part) result.push_back(size);
  }
  return result;
}

void check_distinct_elements(const char* op, const Tensor& x) {
  check(x.is_contiguous() || fusion::is_one_to_one({.strides = x.strides()}, x.shape()),
        "{}: elements of the tensor {} share memory (strides {}); clone it first", op, x.shape(), x.strides());
}

void check_holds(const char* op, DType dtype, Number value) {
  if (is_floating(dtype) || dtype == boolean || (dtype == int64 && value.dtype() != float64)) return;
  const double end = std::ldexp(1, traits(dtype).digits);
  const auto number = value.as<double>();
  check(number >= (traits(dtype).has_sign ? -end : 0) && number < end, "{}: {} cannot hold {}", op, dtype, number);
}

DType autocast_dtype(const Tensor& x) {
  return x.dtype() == float32 && is_half(modes().autocast) ? modes().autocast : x.dtype();
}

DType sum_dtype(const Tensor& x) {
  return is_half(x.dtype()) && is_half(modes().autocast) ? float32 : promote(x.dtype(), int64);
}

Tensor with_full_range(const Tensor& x) {
  return modes().autocast == float16 && x.defined() && x.dtype() == float16 ? to(x, float32) : x;
}

Tensor as_index(const char* op, const Tensor& index) {
  check(index.dtype() != boolean && !is_floating(index.dtype()), "{}: indices must be integers, not {}", op,
        index.dtype());
  return to(index, int64);
}

Live<RandomKey> draw_key(const Generator& generator) {
  const auto draw = [&] {
    return live([generator] {
      const Generator::State state = generator.advance();
      return RandomKey{state.seed, state.draws};
    });
  };
  const auto& recomputation = Recomputation::active();
  return recomputation ? recomputation->key(draw) : draw();
}

void check_dropout_rate(const char* op, double rate) {
  check(rate >= 0 && rate <= 1, "{}: the dropout rate must be from 0 to 1, not {}", op, rate);
}

Dropout draw_dropout(const char* op, double rate, const Generator& generator) {
  check_dropout_rate(op, rate);
  constexpr double steps = 65536;
  const double threshold = std::round(rate * steps);
  if (threshold == 0) return {};
  return {static_cast<uint32_t>(threshold), rate < 1 ? 1 / (1 - rate) : 0, draw_key(generator)};
}

}  // namespace flashgrad::detail

std::ostream& flashgrad::operator<<(std::ostream& out, const ValuesAndIndices& result) {
  return out << "values: " << result.values << "\nindices: " << result.indices;
}
