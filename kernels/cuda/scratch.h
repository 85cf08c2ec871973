// Host-side helpers for the memory that kernels pass among themselves.
#pragma once

#include "../backend.h"

namespace flashgrad::detail::cuda {

/// A contiguous view under another shape.
inline View reshaped(const View& view, const Shape& shape) {
  return {view.data, view.dtype, shape, contiguous_strides(shape)};
}

/// Contiguous memory that lasts for the kernels that are started during its life.
class Scratch {
 public:
  Scratch(const Shape& shape, DType dtype)
      : buffer_(Device::cuda, shape.numel() * element_size(dtype)),
        view_{buffer_.data(), dtype, shape, contiguous_strides(shape)} {}
  const View& view() const { return view_; }

 private:
  Buffer buffer_;
  View view_;
};

}  // namespace flashgrad::detail::cuda
