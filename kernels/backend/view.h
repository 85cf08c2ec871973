#pragma once

#include <span>

#include "../dtype.h"
#include "../portable/scalar.h"
#include "../shape.h"

namespace flashgrad::detail {

/// Memory that a kernel reads or fills, owned by someone else. Strides count elements and are never negative; 0
/// broadcasts. A default View stands for an optional argument that was left out.
struct View {
  void* data = nullptr;
  DType dtype = float32;
  Shape shape;
  Shape strides;

  explicit operator bool() const { return data != nullptr; }
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  int64_t numel() const { return shape.numel(); }
  bool is_aligned(size_t bytes) const { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }
  int64_t bytes() const { return data == nullptr ? 0 : numel() * element_size(dtype); }
};

Shape contiguous_strides(const Shape& shape);
bool is_contiguous(const Shape& shape, const Shape& strides);

/// A contiguous view under another shape.
inline View reshaped(const View& view, const Shape& shape) {
  return {view.data, view.dtype, shape, contiguous_strides(shape)};
}
/// `count` entries of the first dimension, from `first` on. A view that was left out stays so.
View sliced(View view, int64_t first, int64_t count);

/// Rewrites views of one shape to as few dimensions as possible (at least one), ordered by the first view's strides,
/// largest first. Views that were left out are skipped.
void coalesce(std::span<View> views);

/// Calls `visit` with a Float16 for float16, and otherwise a BFloat16.
template <class Visit>
void with_half_type(DType dtype, Visit visit) {
  if (dtype == float16) return visit(Float16{});
  visit(BFloat16{});
}

/// Calls `visit` with a value of the type that stores a floating `dtype`.
template <class Visit>
void with_floating_type(DType dtype, Visit visit) {
  if (is_half(dtype)) return with_half_type(dtype, visit);
  if (dtype == float32) return visit(float{});
  visit(double{});
}

/// The dtype that arithmetic on `dtype` runs in: float32, float64 or int64.
constexpr DType wide(DType dtype) { return !is_floating(dtype) ? int64 : dtype == float64 ? float64 : float32; }

/// Calls `visit` with a value of the type `wide(dtype)`.
template <class Visit>
void with_wide_type(DType dtype, Visit visit) {
  if (wide(dtype) == int64) return visit(int64_t{});
  if (wide(dtype) == float32) return visit(float{});
  visit(double{});
}

}  // namespace flashgrad::detail
