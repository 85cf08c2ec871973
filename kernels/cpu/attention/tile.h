// Small matrices that stay in cache, and their matmul.
#pragma once

#include "../../runtime/runtime.h"
#include "../lane_math.h"
#include "../rows.h"
#include "../transpose.h"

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
    for_rows(view, offset, rows, [](T* own, const auto* stored, int64_t n) { load_floats(stored, n).store(own); });
  }
  void store(const View& view, int64_t offset, int64_t rows) const {
    for_rows(view, offset, rows, [](T* own, auto* stored, int64_t n) { store_floats(Lanes<T>::load(own), stored, n); });
  }

  /// Becomes the transpose of the first `rows` rows of `from`, padded with zeros.
  void transpose(const Tile& from, int64_t rows) const {
    if (rows < pitch) clear(from.columns);
    cpu::transpose((*this)[0], pitch, from[0], from.pitch, rows, from.columns);
  }

  const int64_t columns;
  const int64_t pitch;

 private:
  template <class Move>
  void for_rows(const View& view, int64_t offset, int64_t rows, Move move) const {
    const auto each = [&, width = columns, own_pitch = pitch, step = view.strides[2]](auto* stored) {
      for (T *own = (*this)[0], *end = (*this)[rows]; own < end; own += own_pitch, stored += step) {
        for_lanes<T>(width, [&](int64_t at, auto n) { move(own + at, stored + at, n); });
      }
    };
    if constexpr (same_type<T, float>) {
      if (view.dtype == bfloat16) return each(view.as<BFloat16>() + offset);
      if (view.dtype == float16) return each(view.as<Float16>() + offset);
    }
    each(view.as<T>() + offset);
  }

  Buffer memory_;
};

/// c [rows, width] = factor a [rows, depth] b [depth, width], or += with `accumulate`. The rows of b and c are `width`
/// apart, which is whole registers. `a` is read an element at a time, so its strides are free and transposing it costs
/// nothing.
template <class T>
struct TileMatmul {
  T* c;
  const T* a;
  int64_t a_row_stride, a_depth_stride;
  const T* b;
  int64_t rows, depth, width;
  bool accumulate;
  T factor;
  /// Allows rounding the operands to bfloat16, on a processor that multiplies those twice as fast. One of a's strides
  /// must then be 1, with whole registers to read along it, and each operand is at most 64 by 256.
  bool may_round;

  void run() const;
};

}  // namespace flashgrad::detail::cpu
