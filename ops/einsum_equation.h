// Reads an equation of `einsum`, and checks it against the operands.
#pragma once

#include <string_view>

#include "../autograd/function.h"

namespace flashgrad::detail {

/// One character for each dimension: its letter, or for one of "...", the digit that counts it from the right.
using Labels = std::string;

inline bool has_label(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }

struct Equation {
  Equation(std::string_view text, const Tensors& operands);

  /// After broadcasting.
  Shape shape_of(const Labels& labels) const;
  /// The product of the sizes, as a double, since it may overflow int64.
  double count_of(const Labels& labels) const;

  std::vector<Labels> inputs;
  Labels output;

 private:
  void add_input(std::string_view text, std::string_view term, const Shape& shape);

  std::array<int64_t, 128> sizes_;
};

}  // namespace flashgrad::detail
