// Operands are contracted two at a time, each pair by one `matmul` or one multiplication.
#include "einsum.h"

#include <tuple>

#include "arithmetic.h"
#include "creation.h"
#include "einsum_equation.h"
#include "matmul.h"
#include "reduction.h"
#include "support.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

Labels among(Labels labels, const Labels& others) {
  std::erase_if(labels, [&](char label) { return !has_label(others, label); });
  return labels;
}

Labels without(Labels labels, const Labels& others) {
  std::erase_if(labels, [&](char label) { return has_label(others, label); });
  return labels;
}

Labels either(const Labels& a, const Labels& b) { return a + without(b, a); }

/// The view of a tensor with `labels` that has only one dimension for each of `distinct`, and none for other labels.
struct Diagonal {
  Labels labels, distinct;

  Tensor of(const Tensor& x) const {
    Shape shape = Shape::filled(static_cast<int>(distinct.size()), 0);
    Shape strides = shape;
    for (int d = 0; d < x.dim(); ++d) {
      if (!has_label(distinct, labels[d])) continue;
      const auto at = static_cast<int>(distinct.find(labels[d]));
      shape[at] = x.shape()[d];
      strides[at] += x.strides()[d];
    }
    return alias(x, shape, strides);
  }
};

Tensor take_diagonal(const Tensor& x, const Diagonal& diagonal);

/// Zeros of `shape` with `values` on the diagonal. This and `take_diagonal` are each other's gradient.
Tensor place_diagonal(const Tensor& values, const Shape& shape, const Diagonal& diagonal) {
  const Tensor out = zeros(shape, like(values));
  copy_values(diagonal.of(out), values);
  return record_plain("einsum", out, {values}, {},
                      [diagonal](const Backward& pass) { return Tensors{take_diagonal(pass.grad(), diagonal)}; });
}

Tensor take_diagonal(const Tensor& x, const Diagonal& diagonal) {
  return record_plain("einsum", diagonal.of(x), {x}, {}, [diagonal, shape = x.shape()](const Backward& pass) {
    return Tensors{place_diagonal(pass.grad(), shape, diagonal)};
  });
}

/// An operand or a partial result. Its labels are distinct and none has size 1, so broadcasting reduces to a label that
/// only one side has.
struct Factor {
  Tensor values;
  Labels labels;

  int dim_of(char label) const { return static_cast<int>(labels.find(label)); }
  int64_t stride_of(char label) const { return values.strides()[dim_of(label)]; }

  /// Some of its labels, from the largest stride to the smallest: the order in which they may merge with no copy.
  Labels in_memory_order(Labels some) const {
    std::ranges::sort(some, std::greater(), [&](char label) { return std::pair(stride_of(label), -dim_of(label)); });
    return some;
  }

  /// The values with their dimensions in the order that they have in `order`, and then in `shape`.
  Tensor arranged(const Labels& order, const Shape& shape) const {
    Shape dims;
    for (const char label : among(order, labels)) dims.push_back(dim_of(label));
    const Tensor ordered = std::ranges::is_sorted(dims) ? values : permute(values, dims);
    return ordered.shape() == shape ? ordered : reshape(ordered, shape);
  }

  /// With a dimension for each of `order`, which is of size 1 for a label that it lacks.
  Tensor spread_over(const Labels& order) const {
    Shape shape;
    for (const char label : order) shape.push_back(has_label(labels, label) ? values.shape()[dim_of(label)] : 1);
    return arranged(order, shape);
  }

  Factor summed_to(const Labels& needed) const {
    Shape dims;
    for (const char label : without(labels, needed)) dims.push_back(dim_of(label));
    return dims.empty() ? *this : Factor{sum(values, dims), among(labels, needed)};
  }
};

Factor factor_of(const Tensor& x, const Labels& labels) {
  Labels distinct;
  Shape shape;
  for (int d = 0; d < x.dim(); ++d) {
    if (x.shape()[d] == 1 || has_label(distinct, labels[d])) continue;
    distinct += labels[d];
    shape.push_back(x.shape()[d]);
  }
  if (shape == x.shape()) return {x, labels};
  const bool repeats = among(labels, distinct) != distinct;
  return {repeats ? take_diagonal(x, {labels, distinct}) : reshape(x, shape), distinct};
}

/// Multiplies two factors, and sums over the labels that are not `needed`, all of which they share.
Factor contract(const Equation& equation, const Factor& left, const Factor& right, const Labels& needed) {
  const Factor& larger = left.values.numel() >= right.values.numel() ? left : right;
  const Labels shared = larger.in_memory_order(among(left.labels, right.labels));
  const Labels inner = without(shared, needed);
  Labels batch = among(shared, needed);
  Labels rows = left.in_memory_order(without(left.labels, shared));
  Labels columns = right.in_memory_order(without(right.labels, shared));
  const size_t rank = batch.size() + rows.size() + columns.size();
  check(rank <= Shape::max_rank, "einsum: a partial result needs {} dimensions, and the limit is {}", rank,
        Shape::max_rank);

  if (inner.empty()) {
    const Labels all = either(left.labels, right.labels);
    const Labels order = either(among(equation.output, all), all);
    return {left.spread_over(order) * right.spread_over(order), order};
  }
  if (rows.empty() && columns.empty() && !batch.empty()) {
    // Dot products are too small to be worth a matmul each. A 16-bit result is rounded once, as in `matmul`.
    const DType dtype = autocast_dtype(larger.values);
    const Tensor terms = to(left.spread_over(shared), wide(dtype)) * to(right.spread_over(shared), wide(dtype));
    return {to(Factor{terms, shared}.summed_to(needed).values, dtype), batch};
  }

  // In "bcp,oc->bop", b and p could merge only by a copy. So b becomes a batch, over which the other side broadcasts,
  // unless that side's gradient would then be larger than the copy.
  Labels& own = &larger == &left ? rows : columns;
  Labels leading = own;
  std::erase_if(leading, [&](char label) { return larger.stride_of(label) < larger.stride_of(inner[0]); });
  const Labels trailing = without(own, leading);
  const double other_count = equation.count_of(&larger == &left ? columns : rows);
  if (batch.empty() && equation.count_of(trailing) >= std::max(other_count, 16.0)) {
    batch = leading;
    own = trailing;
  }

  const auto matrices = [&](const Factor& factor, const Labels& down, const Labels& across) {
    Shape shape = {equation.shape_of(down).numel(), equation.shape_of(across).numel()};
    if (!batch.empty()) shape.insert(0, equation.shape_of(among(batch, factor.labels)).numel());
    return factor.arranged(batch + down + across, shape);
  };
  const Tensor result = matmul(matrices(left, rows, inner), matrices(right, inner, columns));
  const Labels labels = batch + rows + columns;
  const Shape shape = equation.shape_of(labels);
  return {result.shape() == shape ? result : reshape(result, shape), labels};
}

/// The labels of the output, and of all factors but two.
Labels needed_after(const Equation& equation, const std::vector<Factor>& factors, size_t first, size_t second) {
  Labels needed = equation.output;
  for (size_t i = 0; i < factors.size(); ++i) {
    if (i != first && i != second) needed += factors[i].labels;
  }
  return needed;
}

/// The greedy choice: the pair whose contraction frees the most memory, and of those the cheapest. Outer products come
/// last.
std::pair<size_t, size_t> next_pair(const Equation& equation, const std::vector<Factor>& factors) {
  std::pair<size_t, size_t> best = {0, 1};
  if (factors.size() == 2) return best;
  const auto cost = [&](size_t first, size_t second) {
    const Labels &a = factors[first].labels, &b = factors[second].labels;
    const Labels all = either(a, b), kept = among(all, needed_after(equation, factors, first, second));
    const bool is_outer = among(a, b).empty() && !a.empty() && !b.empty();
    const double growth = equation.count_of(kept) - equation.count_of(a) - equation.count_of(b);
    return std::tuple(kept.size() > Shape::max_rank, is_outer, growth, equation.count_of(all));
  };
  auto least = cost(0, 1);
  for (size_t second = 2; second < factors.size(); ++second) {
    for (size_t first = 0; first < second; ++first) {
      if (const auto found = cost(first, second); found < least) least = found, best = {first, second};
    }
  }
  return best;
}

/// The dtype in which several operands are multiplied.
DType contraction_dtype(const Equation& equation, const Tensors& operands) {
  DType dtype = autocast_dtype(operands[0]);
  Labels seen, summed;
  for (size_t i = 0; i < operands.size(); ++i) {
    check_same_device("einsum", {operands[0], operands[i]});
    dtype = promote(dtype, autocast_dtype(operands[i]));
    summed += without(among(equation.inputs[i], seen), equation.output);
    seen += equation.inputs[i];
  }
  check(is_floating(dtype) || summed.empty(), "einsum: a sum of products needs a floating dtype, not {}", dtype);
  return dtype;
}

}  // namespace

Tensor einsum(std::string_view equation, const Tensors& operands) {
  FG_OP;
  const Equation parsed(equation, operands);
  const DType dtype = contraction_dtype(parsed, operands);
  std::vector<Factor> factors;
  for (size_t i = 0; i < operands.size(); ++i) {
    // Autocast's casts are left to `matmul`, which may have a cached 16-bit copy.
    const Tensor& x = operands[i];
    factors.push_back(factor_of(autocast_dtype(x) == dtype ? x : to(x, dtype), parsed.inputs[i]));
  }
  for (size_t i = 0; i < factors.size(); ++i) factors[i] = factors[i].summed_to(needed_after(parsed, factors, i, i));

  while (factors.size() > 1) {
    const auto [first, second] = next_pair(parsed, factors);
    // The side that comes first in the output gives the rows, so that the result is contiguous more often.
    const auto place = [&](const Factor& side, const Factor& other) {
      return parsed.output.find_first_of(without(side.labels, other.labels));
    };
    Factor &a = factors[first], &b = factors[second];
    if (place(b, a) < place(a, b)) std::swap(a, b);
    a = contract(parsed, a, b, needed_after(parsed, factors, first, second));
    factors.erase(factors.begin() + static_cast<ptrdiff_t>(second));
  }
  const Tensor result = factors[0].spread_over(parsed.output);
  return operands.size() > 1 && is_floating(dtype) ? to(result, dtype) : result;
}

}  // namespace flashgrad
