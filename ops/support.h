// What the ops' implementations share.
#pragma once

#include "../tensor/generator.h"
#include "../tensor/impl.h"
#include "operand.h"

namespace flashgrad::detail {

/// `record` for an op whose backward is made of differentiable ops.
Tensor record_plain(const char* name, Tensor output, Tensors inputs, Tensors saved,
                    std::function<Tensors(const Backward&)> backward);

/// For an op that took a kernel of FG_SHORTCUTS, where that cannot give the gradients: those of its composed form, for
/// its first inputs.
Tensors composed_gradients(const Backward& pass, const Tensors& inputs,
                           const std::function<Tensor(const Tensors&)>& composed);

Shape broadcast_shapes(const char* op, const Shape& a, const Shape& b);
/// Sums a gradient over the dimensions along which a tensor of `shape` was broadcast.
Tensor sum_to(const Tensor& grad, const Shape& shape);
/// `sum`, with a result of the given dtype.
Tensor sum_as(const Tensor& x, const Dims& dims, DType dtype, bool keepdim = false);
/// Fills in a size of -1, and checks that the shape holds `count` elements.
Shape resolve_shape(const char* op, const Shape& shape, int64_t count);

/// `wrap_dim` for an op that needs the dimension to be there.
int existing_dim(const char* op, const Tensor& x, int dim);
/// Which dimensions `dims` names: all if it is empty. Naming one twice is an error.
std::array<bool, Shape::max_rank> chosen_dims(const char* op, const Dims& dims, int rank);
/// `shape` as [before, first up to last, after].
Shape around(const Shape& shape, int first, int last);
/// `shape` with `sizes` in place of its entries from `first` up to `last`.
Shape spliced(const Shape& shape, int first, int last, const Shape& sizes);
inline Shape appended(const Shape& shape, const Shape& sizes) {
  return spliced(shape, shape.size(), shape.size(), sizes);
}
/// x's shape as [rows, last dimension].
inline Shape rows_of(const Tensor& x) { return around(x.shape(), std::max(x.dim() - 1, 0), x.dim()).sub(0, 2); }

/// For a tensor that is about to be written: throws if it has been expanded, say.
void check_distinct_elements(const char* op, const Tensor& x);
/// Throws if `value` lies outside an integer dtype's range.
void check_holds(const char* op, DType dtype, Number value);
/// What C++'s numbers become: a real is float32.
inline DType default_dtype(DType of_number) { return is_floating(of_number) ? float32 : of_number; }
/// The dtype in which a product or an attention takes `x`, given Autocast.
DType autocast_dtype(const Tensor& x);
/// The dtype of a sum of `x`. Under Autocast, one of 16-bit terms stays in float32.
DType sum_dtype(const Tensor& x);
/// For an op whose results soon leave float16's range: under Autocast, a float16 `x` in float32, and otherwise `x`.
Tensor with_full_range(const Tensor& x);
/// `x` itself if it has a last stride of 1, or is undefined; otherwise a copy.
inline Tensor with_dense_rows(const Tensor& x) { return !x.defined() || x.strides().back() == 1 ? x : copy_of(x); }
/// An integer tensor as int64.
Tensor as_index(const char* op, const Tensor& index);

/// One draw from `generator`, repeated in each replay of a captured step and in a checkpoint's second run.
Live<RandomKey> draw_key(const Generator& generator);
void check_dropout_rate(const char* op, double rate);
/// Checks the rate, and draws only if it is above 0.
Dropout draw_dropout(const char* op, double rate, const Generator& generator);

}  // namespace flashgrad::detail
