// Slopes from finite differences, with bounds on what rounding, curvature and kinks leave unknown.
#pragma once

#include <functional>
#include <vector>

#include "../gradcheck.h"

namespace flashgrad::detail {

using Values = std::vector<double>;

/// Some outputs as functions of one number.
struct Line {
  /// How far each output moves when the number moves by `step`.
  std::function<Values(double step)> change;
  Values sizes;     ///< of the outputs, which sets their rounding
  double position;  ///< the size of the number
  double scale;     ///< and of its like; above 0
};

struct Verdict {
  enum Kind : unsigned char { agrees, undecided, differs };
  Kind kind;
  double slope;
};

/// Judges a slope that is claimed for each output. Where there is no slope, a claim up to its `residues` entry passes
/// as what backward's own rounding leaves of terms that cancel.
std::vector<Verdict> judge(const Line& line, const Values& claimed, const Values& residues,
                           const GradcheckOptions& options);

}  // namespace flashgrad::detail
