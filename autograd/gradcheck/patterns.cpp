#include "patterns.h"

#include <algorithm>
#include <cmath>

#include "../../kernels/check.h"

namespace flashgrad::detail {
namespace {

bool alike(double a, double b) { return std::abs(a - b) <= 1e-4 * std::abs(b) + 1e-13; }

/// Where an element lies once the last two dimensions have changed places.
int64_t transposed(int64_t index, const Shape& shape) {
  const int64_t rows = shape[shape.size() - 2];
  const int64_t columns = shape.back();
  const int64_t within = index % (rows * columns);
  return index - within + within % columns * rows + within / columns;
}

}  // namespace

std::string pattern_of(const std::vector<Mismatch>& mismatches, const std::vector<Values>& claimed,
                       const Shape& input) {
  const auto all = [&](auto holds) { return std::all_of(mismatches.begin(), mismatches.end(), holds); };
  const Mismatch& first = mismatches.front();
  const double factor = first.claimed / first.slope;

  if (all([](const Mismatch& m) { return !std::isfinite(m.claimed); })) return "backward's values are not finite";
  if (all([](const Mismatch& m) { return m.claimed == 0; })) return "backward gives 0 for each";
  if (all([](const Mismatch& m) { return m.slope == 0; })) return "the output does not depend on them";
  if (all([](const Mismatch& m) { return alike(m.claimed / m.slope, -1); })) return "the sign is wrong";
  if (all([&](const Mismatch& m) { return alike(m.claimed / m.slope, factor); }))
    return message("backward is off by a constant factor of {:.6g}", factor);
  if (input.size() >= 2 &&
      all([&](const Mismatch& m) { return alike(claimed[m.row][transposed(m.column, input)], m.slope); }))
    return "the gradient is transposed in its last two dimensions";
  if (std::ssize(claimed) == input.numel() &&
      all([&](const Mismatch& m) { return alike(claimed[m.column][m.row], m.slope); }))
    return "a transpose is missing: backward applies the Jacobian itself";
  if (all([&](const Mismatch& m) { return alike(m.claimed - m.slope, first.claimed - first.slope); }))
    return message("backward is off by a constant term of {:.6g}", first.claimed - first.slope);
  return "";
}

}  // namespace flashgrad::detail
