// Decides which results are written. One that is cheap to make again, such as silu(x) or a norm's x * scale, is not:
// its op is kept as a recipe, and joins the kernel of whoever reads it later. That is usually the backward pass.
#pragma once

#include "groups.h"

namespace flashgrad::detail::fusion {

enum class Fate : unsigned char { dropped, written, recipe };

/// What becomes of each op's result. A kernel is about to read or write `demanded`; without it, there are no recipes.
std::vector<Fate> fates_of(const QueuedOps& ops, const Graph& graph, const std::vector<Group>& groups,
                           const Memory* demanded);

}  // namespace flashgrad::detail::fusion
