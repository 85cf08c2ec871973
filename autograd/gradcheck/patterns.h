#pragma once

#include "differences.h"

namespace flashgrad::detail {

/// An entry of one input's Jacobian: a row for each output, and a column for each of the input's elements.
struct Mismatch {
  int64_t row, column;
  double claimed, slope;
};

/// What the mismatches have in common, in words, or nothing. `claimed` is the whole Jacobian that backward gave.
std::string pattern_of(const std::vector<Mismatch>& mismatches, const std::vector<Values>& claimed, const Shape& input);

}  // namespace flashgrad::detail
