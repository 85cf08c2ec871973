// Small matrices that stay in cache, and their product.
#pragma once

#include "../../runtime.h"
#include "../lanes.h"
#include "../rows.h"

namespace flashgrad::detail::cpu {

/// Rows of T, each padded to whole registers.
template <class T>
class Tile {
 public:
  Tile(int64_t rows, int64_t columns)
      : columns(columns),
        pitch(ceil_div<int64_t>(columns, Lanes<T>::count) * Lanes<T>::count),
        memory_(Device::cpu, rows * pitch * sizeof(T)) {}

  T* operator[](int64_t row) const { return memory_.data<T>() + row * pitch; }
  void clear(int64_t rows) const { std::fill_n((*this)[0], rows * pitch, T(0)); }
  void scale_row(int64_t row, T factor) const {
    T* values = (*this)[row];
    for (int64_t at = 0; at < pitch; at += Lanes<T>::count) {
      (Lanes<T>::load(values + at) * Lanes<T>::broadcast(factor)).store(values + at);
    }
  }

  /// Copies `rows` rows of a [batch, heads, time, size] view, from the element at `offset` on.
  void load(const View& view, int64_t offset, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) {
      T* to = (*this)[row];
      const T* from = read_row(view, offset + row * view.strides[2], 1, columns, to);
      for_lanes<T>(columns, [&](int64_t at, auto n) { Lanes<T>::load(from + at, n).store(to + at); });
    }
  }
  void store(const View& view, int64_t offset, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) write_row(view, offset + row * view.strides[2], 1, columns, (*this)[row]);
  }

  /// Becomes the transpose of the first `rows` rows of `from`, padded with zeros.
  void transpose(const Tile& from, int64_t rows) const {
    for (int64_t column = 0; column < from.columns; ++column) {
      T* to = (*this)[column];
      for (int64_t row = 0; row < rows; ++row) to[row] = from[row][column];
      std::fill(to + rows, to + pitch, T(0));
    }
  }

  const int64_t columns;
  const int64_t pitch;

 private:
  Buffer memory_;
};

/// c [rows, width] = a [rows, depth] b [depth, width], or += with `accumulate`. The rows of b and c are `width` apart,
/// which is whole registers. `a` is read an element at a time, so its strides are free and transposing it costs
/// nothing.
template <class T>
struct Product {
  T* c;
  const T* a;
  int64_t a_row_stride, a_depth_stride;
  const T* b;
  int64_t rows, depth, width;
  bool accumulate;

  void run() const;
};

}  // namespace flashgrad::detail::cpu
