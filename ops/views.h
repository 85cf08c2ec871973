// Ops that share their input's memory where they can, and conversions.
#pragma once

#include <limits>

#include "operand.h"

namespace flashgrad {

/// Each returns `x` itself if nothing has to change.
[[nodiscard]] Tensor to(const Tensor& x, DType dtype);
[[nodiscard]] Tensor to(const Tensor& x, Device device);
Tensor contiguous(const Tensor& x);
/// A contiguous copy.
Tensor clone(const Tensor& x);

/// One size may be -1. Copies only if the strides allow no view.
Tensor reshape(const Tensor& x, const Shape& shape);
Tensor flatten(const Tensor& x, Dim first = 0, Dim last = -1);
Tensor unflatten(const Tensor& x, Dim dim, const Shape& sizes);
Tensor unsqueeze(const Tensor& x, Dim dim);
/// Removes those of `dims` (by default, all) whose size is 1.
Tensor squeeze(const Tensor& x, const Dims& dims = {});
Tensor permute(const Tensor& x, const Dims& order);
Tensor transpose(const Tensor& x, Dim first = -2, Dim second = -1);
/// A size of -1 keeps that dimension as it is.
Tensor expand(const Tensor& x, const Shape& shape);

inline constexpr int64_t to_end = std::numeric_limits<int64_t>::max();

/// Python's x[start:end:step] along `dim`, for a positive step.
Tensor slice(const Tensor& x, Dim dim, int64_t start, int64_t end = to_end, int64_t step = 1);
Tensor narrow(const Tensor& x, Dim dim, int64_t start, int64_t length);
/// x[index] along `dim`, which is removed.
Tensor select(const Tensor& x, Dim dim, int64_t index);
/// Windows of `size` that start `step` apart along `dim`; a window's elements form a new last dimension.
Tensor unfold(const Tensor& x, Dim dim, int64_t size, int64_t step);

}  // namespace flashgrad
