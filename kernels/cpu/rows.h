// Reading, writing and computing on rows of values, in the type that a kernel computes in.
#pragma once

#include <array>
#include <vector>

#include "../backend/view.h"
#include "../portable/formulas.h"
#include "../portable/random.h"

namespace flashgrad::detail::cpu {

/// Elements that a kernel takes at a time: few enough that converted operands stay in the first-level cache.
inline constexpr int64_t piece = 1024;

// In all of these, T is float, double, int64_t or uint8_t.

/// `count` values of `view`, `stride` apart from element `offset` on. Returns the view's own memory if that is already
/// contiguous and of type T, and otherwise a copy in `scratch`.
template <class T>
const T* read_row(const View& view, int64_t offset, int64_t stride, int64_t count, T* scratch);

/// Where to compute a row that `write_row` will then store: in place if possible, and otherwise in `scratch`.
template <class T>
T* row_target(const View& view, int64_t offset, int64_t stride, T* scratch);

template <class T>
void write_row(const View& view, int64_t offset, int64_t stride, int64_t count, const T* values);

/// Rows of neighbouring values, which start `pitch` values apart.
struct Lines {
  void* data = nullptr;
  int64_t pitch = 0;
};
/// Applies one formula to `rows` x `columns` values: the output, and then three inputs, used or not.
using FormulaLoop = void (*)(int64_t rows, int64_t columns, const std::array<Lines, 4>& operands);
template <class T>
FormulaLoop formula_loop(Formula formula);

/// out[i] = formula(a[i], b[i], c[i]), vectorised. For uint8_t, the formula must give 0 or 1.
template <class T>
void apply_formula(Formula formula, int64_t count, T* out, const T* a, const T* b = nullptr, const T* c = nullptr);

template <class T>
void add_to(T* sums, const T* terms, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
}

/// out = dropout(in) for `count` floating elements, the first of which is element `first` of its tensor.
template <class T>
void drop_row(const Dropout& dropout, int64_t first, int64_t count, T* out, const T* in);

/// 1 where dropout keeps the elements `first`, `first + step` and so on, and 0 where it drops them.
template <class T>
void mask_row(const Dropout& dropout, int64_t first, int64_t step, int64_t count, T* out);

/// A FormulaLoop that fills each row of the output, which is dense, with one of the input's values.
template <class T>
void spread_rows(int64_t rows, int64_t columns, const std::array<Lines, 4>& operands);

/// Reduces each of up to `piece` rows of the input to one of the output's values, as an unfused reduction does. Both
/// are float32 or float64, and a row is at most `longest_fused_row` long.
FormulaLoop reduction_loop(Combine combine, DType out, DType in);

/// Calls `visit` with a constant for a width of 2, 4 or 8, over which the compiler can vectorise a loop across rows.
/// Returns false for any other.
template <class Visit>
bool with_narrow_width(int64_t width, Visit visit) {
  if (width == 2) return visit(std::integral_constant<int, 2>()), true;
  if (width == 4) return visit(std::integral_constant<int, 4>()), true;
  if (width == 8) return visit(std::integral_constant<int, 8>()), true;
  return false;
}

/// Calls `visit` with a float or a double: the type that a floating `dtype` is computed in.
template <class Visit>
void with_compute_type(DType dtype, Visit visit) {
  if (dtype == float64) return visit(double{});
  visit(float{});
}

/// One thread's access, in type T, to the rows of a contiguous view of any dtype.
template <class T>
class Rows {
 public:
  Rows(const View& view, int64_t width) : view_(view), width_(width), scratch_(view ? width : 0) {}

  const T* read(int64_t row) { return read_row(view_, row * width_, 1, width_, scratch_.data()); }
  T* target(int64_t row) { return row_target(view_, row * width_, 1, scratch_.data()); }
  void write(int64_t row, const T* values) { write_row(view_, row * width_, 1, width_, values); }

 private:
  const View& view_;
  int64_t width_;
  std::vector<T> scratch_;
};

/// Where element `index`, counted in row-major order over the first `rank` dimensions, lies in `view`.
inline int64_t offset_of(const View& view, int64_t index, int rank) {
  int64_t offset = 0;
  for (int d = rank - 1; d > 0; --d) {
    offset += index % view.shape[d] * view.strides[d];
    index /= view.shape[d];
  }
  return rank > 0 ? offset + index * view.strides[0] : 0;
}

}  // namespace flashgrad::detail::cpu
