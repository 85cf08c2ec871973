// Slopes from finite differences, with bounds on what rounding, curvature and kinks leave unknown.
#pragma once

#include <functional>
#include <vector>

#include "../gradcheck.h"

namespace flashgrad::detail {

using Values = std::vector<double>;

/// The outputs as functions of one scalar input.
struct Line {
  /// How much each output changes when the input changes by `step`.
  std::function<Values(double step)> change;
  Values sizes;     ///< the outputs' magnitudes, which set their rounding errors
  double position;  ///< the input's magnitude
  double scale;     ///< the typical magnitude of such an input; above 0
};

struct Verdict {
  enum Kind : unsigned char { agrees, undecided, differs };
  Kind kind;
  double slope;
};

/// Compares backward's slope for each output with finite differences. Where the true slope is 0, a value up to the
/// output's entry in `residues` passes, since backward's own rounding leaves that much of terms that cancel.
std::vector<Verdict> judge(const Line& line, const Values& claimed, const Values& residues,
                           const GradcheckOptions& options);

}  // namespace flashgrad::detail
