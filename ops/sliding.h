// The checks and sizes that the ops on images share.
#pragma once

#include "../kernels/backend/image_arguments.h"
#include "convolution.h"

namespace flashgrad::detail {

inline Shape as_shape(Size2d size) { return {size.height, size.width}; }

/// Kernels count the pixels of one plane, the last two dimensions of `shape`, in 32 bits.
void check_image_size(const char* op, const Shape& shape);
Sliding checked_sliding(const char* op, Size2d window, Size2d stride, Size2d padding, Size2d dilation = 1);
/// `shape` with the output's height and width. It throws if the window does not fit.
Shape sliding_output_shape(const char* op, Shape shape, const Sliding& sliding);

}  // namespace flashgrad::detail
