#include "indexing.h"

#include "../autograd/engine.h"
#include "../autograd/graph.h"
#include "arithmetic.h"
#include "by_index.h"
#include "creation.h"
#include "support.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

IndexArgs detail::index_args(const char* op, const Tensor& table, int dim, const Tensor& index, const Tensor& items) {
  // Kernels want at least one dimension.
  const auto indexable = [](const Tensor& x) { return x.dim() == 0 ? view_as(x, {1}) : view_of(x); };
  return {op, indexable(table), indexable(index), indexable(items), dim};
}

void detail::check_index_fits(const char* op, const Tensor& x, int dim, const Tensor& index) {
  check_same_device(op, {x, index});
  bool fits = index.dim() == x.dim();
  for (int d = 0; d < x.dim() && fits; ++d) fits = d == dim || index.shape()[d] <= x.shape()[d];
  check(fits, "{}: the index {} must have the rank of {}, and be no larger outside dimension {}", op, index.shape(),
        x.shape(), dim);
  check(index.numel() == 0 || x.numel() > 0, "{}: cannot index the empty tensor {}", op, x.shape());
}

Tensor detail::take_at(const char* op, const Tensor& x, int dim, const Tensor& index) {
  check_index_fits(op, x, dim, index);
  const Tensor out = allocate(index.shape(), x.dtype(), x.device());
  backend(x.device()).gather(index_args(op, x, dim, index, out));
  return record_plain(op, out, {x}, {index}, [=, shape = x.shape()](const Backward& pass) {
    return Tensors{add_at(op, expand(zeros({}, like(pass.grad())), shape), dim, pass.saved(0), pass.grad())};
  });
}

Tensor detail::merged_at(const char* op, Merge merge, const Tensor& x, int dim, const Tensor& index,
                         const Tensor& source) {
  const Tensor table = copy_of(x, merge == Merge::replace ? x.dtype() : wide(x.dtype()), x.device());
  const Tensor items = source.dtype() == table.dtype() ? source : dense(source, table.dtype());
  IndexArgs args = index_args(op, table, dim, index, items);
  args.merge = merge;
  backend(x.device()).scatter(args);
  return dense(table, x.dtype());
}

Tensor detail::add_at(const char* op, const Tensor& x, int dim, const Tensor& index, const Tensor& source) {
  const Tensor out = merged_at(op, Merge::add, x, dim, index, source);
  return record_plain(op, out, {x, source}, {index}, [=](const Backward& pass) {
    return Tensors{pass.grad(), pass.needs(1) ? take_at(op, pass.grad(), dim, pass.saved(0)) : Tensor()};
  });
}

Tensor detail::index_of_slices(const char* op, const Tensor& index, int dim, Shape shape) {
  check(index.dim() <= 1, "{}: the index must have one dimension, not {}", op, index.shape());
  const Tensor values = flatten(as_index(op, index));
  check(!shape.empty() || values.numel() == 1, "{}: a scalar cannot take {} indices", op, values.numel());
  if (shape.empty()) return reshape(values, {});
  Shape strides = Shape::filled(shape.size(), 0);
  shape[dim] = values.numel();
  strides[dim] = values.strides()[0];
  return alias(values, shape, strides);
}

namespace {

Tensor take_rows(const Tensor& table, const Tensor& ids, DType dtype);

void add_rows_to(const Tensor& table, const Tensor& items, const Tensor& ids) {
  const Tensor rows = dense(items);
  const int64_t count = ids.numel();
  backend(items.device())
      .scatter_add_rows({"embedding", view_of(table), view_as(ids, {count}), view_as(rows, {count, table.size(1)})});
}

Tensor add_rows(const Tensor& items, const Tensor& ids, const Shape& table_shape) {
  const Tensor table = zeros(table_shape, {wide(items.dtype()), items.device()});
  add_rows_to(table, items, ids);
  return record_plain("embedding_backward", table, {items}, {ids}, [](const Backward& pass) {
    return Tensors{take_rows(pass.grad(), pass.saved(0), pass.grad().dtype())};
  });
}

Tensor take_rows(const Tensor& table, const Tensor& ids, DType dtype) {
  const Tensor out = allocate(appended(ids.shape(), {table.size(1)}), dtype, table.device());
  const Tensor rows = dense(table);
  const int64_t count = ids.numel();
  backend(table.device())
      .gather_rows({"embedding", view_of(rows), view_as(ids, {count}), view_as(out, {count, table.size(1)})});
  Tensor taken = record_plain("embedding", out, {table}, {ids}, [table_shape = table.shape()](const Backward& pass) {
    return Tensors{add_rows(pass.grad(), pass.saved(0), table_shape)};
  });
  // An embedding that is tied to the output layer already has a gradient by then, so its rows are added in place. The
  // kernel needs at least float32 for that.
  if (const auto& node = taken.impl().node; node && table.dtype() == wide(dtype)) {
    node->add_to = [](const Tensor& total, const Backward& pass) { add_rows_to(total, pass.grad(), pass.saved(0)); };
  }
  return taken;
}

Tensor as_selection(Tensor copy) {
  copy.impl().is_selection = true;
  return copy;
}

/// Zeros on one side of a diagonal.
Tensor triangle(const char* op, const Tensor& x, int64_t diagonal, bool lower) {
  check(x.dim() >= 2, "{}: needs at least two dimensions, not {}", op, x.shape());
  const int64_t rows = x.size(-2), columns = x.size(-1);
  const Tensor offsets = arange(-rows, columns, 1, {.device = x.device()});
  const Tensor hidden = lower ? offsets > diagonal : offsets < diagonal;
  // Each row of the mask is the row above shifted by one. That would need a negative stride, so the rows are built in
  // reverse and flipped.
  return masked_fill(x, flip(alias(hidden, {rows, columns}, {1, 1}, 1), 0), 0);
}

/// The first `needed` positions along `dim` of the sorted order.
Tensor sorted_positions(const Tensor& x, int dim, bool descending, int64_t needed) {
  const Tensor rows = dense(transpose(alias(x), dim, -1));
  const Tensor positions = allocate(rows.shape(), int64, x.device());
  const Shape shape = rows_of(rows);
  backend(x.device()).sort({view_as(positions, shape), view_as(rows, shape), descending, needed});
  return transpose(needed < shape[1] ? narrow(positions, -1, 0, needed) : positions, dim, -1);
}

}  // namespace

Tensor gather(const Tensor& x, Dim dim, const Tensor& index) {
  FG_OP;
  return as_selection(take_at("gather", x, wrap_dim("gather", dim, x.dim()), as_index("gather", index)));
}

Tensor index_select(const Tensor& x, Dim dim, const Tensor& index) {
  FG_OP;
  const int at = wrap_dim("index_select", dim, x.dim());
  return as_selection(take_at("index_select", x, at, index_of_slices("index_select", index, at, x.shape())));
}

Tensor embedding(const Tensor& ids, const Tensor& weight) {
  FG_OP;
  check_floating("embedding", weight);
  check_same_device("embedding", {ids, weight});
  check(weight.dim() == 2 && (weight.size(0) > 0 || ids.numel() == 0),
        "embedding: the weight must be [count, width], not {}", weight.shape());
  return as_selection(take_rows(weight, dense(as_index("embedding", ids)), autocast_dtype(weight)));
}

Tensor embedding(const Tensor& ids, const Tensor& weight, const EmbeddingOptions& options) {
  FG_OP;
  Tensor rows = embedding(ids, weight);
  if (!options.padding_idx) return rows;
  const int64_t count = weight.size(0), padding = *options.padding_idx;
  check(padding >= -count && padding < count, "embedding: padding_idx {} is outside the {} rows", padding, count);
  if (!rows.requires_grad()) return rows;
  return where(unsqueeze(to(ids, int64) == (padding + count) % count, -1), detach(rows), rows);
}

Tensor one_hot(const Tensor& ids, int64_t classes) {
  FG_OP;
  check(classes > 0, "one_hot: the number of classes must be positive, not {}", classes);
  const Tensor index = unsqueeze(as_index("one_hot", ids), -1);
  const Tensor nothing = expand(zeros({}, like(index)), appended(ids.shape(), {classes}));
  return add_at("one_hot", nothing, ids.dim(), index, ones_like(index));
}

Tensor flip(const Tensor& x, const Dims& dims) {
  FG_OP;
  const auto chosen = chosen_dims("flip", dims, x.dim());
  const Tensor values = alias(x);
  Tensor out = values;
  for (int d = 0; d < x.dim(); ++d) {
    if (chosen[d]) out = index_select(out, d, arange(x.shape()[d] - 1, -1, -1, {.device = x.device()}));
  }
  return record_plain("flip", out.is(values) ? clone(values) : out, {x}, {},
                      [dims](const Backward& pass) { return Tensors{flip(pass.grad(), dims)}; });
}

Tensor tril(const Tensor& x, int64_t diagonal) {
  FG_OP;
  return triangle("tril", x, diagonal, true);
}
Tensor triu(const Tensor& x, int64_t diagonal) {
  FG_OP;
  return triangle("triu", x, diagonal, false);
}

Tensor argsort(const Tensor& x, Dim dim, bool descending) {
  FG_OP;
  return sorted_positions(x, wrap_dim("sort", dim, x.dim()), descending, INT64_MAX);
}

ValuesAndIndices sort(const Tensor& x, Dim dim, bool descending) {
  FG_OP;
  const Tensor indices = contiguous(argsort(x, dim, descending));
  return {gather(x, dim, indices), indices};
}

ValuesAndIndices topk(const Tensor& x, int64_t k, Dim dim, bool largest) {
  FG_OP;
  const int at = wrap_dim("topk", dim, x.dim());
  if (x.dim() == 0 && k == 1) return sort(x, dim);
  check(x.dim() > 0 && k >= 0 && k <= x.shape()[at], "topk: cannot take {} along dimension {} of {}", k, dim,
        x.shape());
  const Tensor indices = contiguous(sorted_positions(x, at, largest, k));
  return {gather(x, at, indices), indices};
}

}  // namespace flashgrad
