// Helpers for the ops. An op validates, broadcasts and allocates, and then calls a Backend kernel that only fills in
// the result. A kernel never waits for the device, so on a GPU a bad index is flagged, and thrown at the next
// synchronisation. An error gives the op, the rule and the values, as in "matmul: inner sizes differ: [8, 32] x [64,
// 10]".
#pragma once

#include "../tensor/generator.h"
#include "../tensor/impl.h"
#include "operand.h"

namespace flashgrad::detail {

/// `record` for an op whose backward is made of differentiable ops, which gives it higher-order gradients.
Tensor record_plain(const char* name, Tensor output, Tensors inputs, Tensors saved,
                    std::function<Tensors(const Backward&)> backward);

/// Differentiates `composed`, the op's form in plain ops, with respect to `inputs`. It is for an op that ran a kernel
/// of FG_SHORTCUTS, where that kernel cannot give the gradients.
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
/// The tensor dtype for a C++ number: any float gives float32.
inline DType default_dtype(DType of_number) { return is_floating(of_number) ? float32 : of_number; }
/// The dtype in which a matmul or attention takes `x`, given Autocast.
DType autocast_dtype(const Tensor& x);
/// The dtype of a sum of `x`. Under Autocast, one of 16-bit terms stays in float32.
DType sum_dtype(const Tensor& x);
/// For an op that easily overflows float16: under Autocast, converts a float16 `x` to float32. Otherwise returns `x`.
Tensor with_full_range(const Tensor& x);
/// `x` itself if it has a last stride of 1, or is undefined; otherwise a copy.
inline Tensor with_dense_rows(const Tensor& x) { return !x.defined() || x.strides().back() == 1 ? x : copy_of(x); }
/// An integer tensor as int64.
Tensor as_index(const char* op, const Tensor& index);

/// Draws one key from `generator`. Each replay of a captured step draws a new one, and a checkpoint's second run reuses
/// the first run's.
Live<RandomKey> draw_key(const Generator& generator);
void check_dropout_rate(const char* op, double rate);
/// Checks the rate, and draws only if it is above 0.
Dropout draw_dropout(const char* op, double rate, const Generator& generator);

}  // namespace flashgrad::detail
