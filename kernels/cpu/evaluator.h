// Runs a program over a tile of elements, one vectorised instruction at a time. A value that is constant along rows,
// columns or diagonals is computed once for each, and cached until an input that it depends on changes.
#pragma once

#include <memory>

#include "../backend/backend.h"
#include "../expr/program.h"

namespace flashgrad::detail::cpu {

/// How a value varies over a tile, and so how many elements it has. The diagonals run from the bottom left corner to
/// the top right one.
enum class Spread : unsigned char { uniform, by_row, by_column, by_diagonal, full };

class Evaluator {
 public:
  /// `inputs` has each input's spread; those by row and by column must count upwards in steps of 1. A tile may have up
  /// to `capacity` elements.
  Evaluator(const Program& program, const std::vector<Spread>& inputs, int64_t capacity);

  void set_tile(int64_t rows, int64_t columns);
  /// `values` are int64_t or of the program's floating type, as the input is, and are read in place.
  void set_input(int slot, const void* values);

  Spread spread(Value value) const { return spreads_[value]; }
  /// The value for each element of the tile, row by row; or with `as`, for each row, column or diagonal. Valid until an
  /// input changes.
  template <class T>
  const T* get(Value value, Spread as = Spread::full) {
    return static_cast<const T*>(fetch(value, as));
  }

 private:
  struct Result {
    const void* values = nullptr;  ///< null when out of date
    std::unique_ptr<Buffer> memory;
  };

  int64_t count(Spread spread) const;
  const void* fetch(Value value, Spread as);
  void compute(const Instruction& instruction, Spread spread, void* out);
  template <class T>
  void widen(const T* in, Spread from, Spread to, T* out) const;

  const Program& program_;
  int64_t capacity_;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  std::vector<const void*> inputs_;
  std::vector<Spread> spreads_;
  std::vector<std::array<Result, 5>> results_;  ///< by value, then by spread
};

}  // namespace flashgrad::detail::cpu
