// Turns a group of ops into one program, and runs it.
#pragma once

#include "recipes.h"

namespace flashgrad::detail::fusion {

/// Writes the results whose fate that is. Returns false, having run nothing, if no one kernel can. `parts` names it
/// for the profiler.
bool run_as_one_kernel(const Group& group, const GroupedOps& ops, const std::vector<Fate>& fates, std::string parts);

}  // namespace flashgrad::detail::fusion
