// Turns a group of ops into one program, and runs it.
#pragma once

#include "recompute.h"

namespace flashgrad::detail::fusion {

/// Writes the results whose fate is `written`. Returns false, having run nothing, if one kernel cannot do it. `parts`
/// names it for the profiler.
bool run_as_one_kernel(const Group& group, const GroupedOps& ops, const std::vector<Fate>& fates, std::string parts);

}  // namespace flashgrad::detail::fusion
