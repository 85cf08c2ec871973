// What the ops' implementations share.
#pragma once

#include "../tensor/generator.h"
#include "../tensor/impl.h"
#include "operand.h"

namespace flashgrad::detail {

/// `record` for an op whose backward is made of differentiable ops.
Tensor record_plain(const char* name, Tensor output, Tensors inputs, Tensors saved,
                    std::function<Tensors(const Backward&)> backward);

Shape broadcast_shapes(const char* op, const Shape& a, const Shape& b);
/// Sums a gradient over the dimensions along which a tensor of `shape` was broadcast.
Tensor sum_to(const Tensor& grad, const Shape& shape);
/// Fills in a size of -1, and checks that the shape holds `count` elements.
Shape resolve_shape(const char* op, const Shape& shape, int64_t count);

DType promote(DType a, DType b);
/// The dtype in which a product or an attention takes `x`, given Autocast.
DType autocast_dtype(const Tensor& x);
/// An integer tensor as int64.
Tensor as_index(const char* op, const Tensor& index);

/// One draw from `generator`, repeated in each replay of a captured step and in a checkpoint's second run.
Live<RandomKey> draw_key(const Generator& generator);
/// Checks the rate, and draws only if it is above 0.
Dropout draw_dropout(const char* op, double rate, const Generator& generator);

}  // namespace flashgrad::detail
