// Runs of values in the type that a kernel computes in.
#pragma once

#include "../portable/formulas.h"
#include "../portable/random.h"
#include "../view.h"

namespace flashgrad::detail::cpu {

// In all of these, T is float, double or int64_t.

/// `count` values of `view`, `stride` apart from element `offset` on. Returns the view's own memory if that already has
/// the form, and otherwise `scratch`.
template <class T>
const T* read_row(const View& view, int64_t offset, int64_t stride, int64_t count, T* scratch);

/// Where to compute a row that `write_row` will then store: in place if possible, and otherwise in `scratch`.
template <class T>
T* row_target(const View& view, int64_t offset, int64_t stride, T* scratch);

template <class T>
void write_row(const View& view, int64_t offset, int64_t stride, int64_t count, const T* values);

/// out[i] = formula(a[i], b[i], c[i]), vectorised. Operands that the formula does not take may be null.
template <class T>
void apply_formula(Formula formula, int64_t count, T* out, const T* a, const T* b, const T* c);

/// out = dropout(in) for `count` floating elements, the first of which is element `first` of its tensor.
template <class T>
void drop_row(const Dropout& dropout, int64_t first, int64_t count, T* out, const T* in);

}  // namespace flashgrad::detail::cpu
