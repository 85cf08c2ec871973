// Decides which results are written. One that is cheap to recompute, such as silu(x) or a norm's x * scale, is not: its
// op is kept, and joins the kernel of whoever reads the result later. That is usually the backward pass.
#pragma once

#include "groups.h"

namespace flashgrad::detail::fusion {

enum class Fate : unsigned char { dropped, written, recomputed };

/// What becomes of each op's result. A kernel is about to read or write `demanded`; if that is null, nothing is left to
/// be recomputed.
std::vector<Fate> fates_of(const QueuedOps& ops, const Graph& graph, const std::vector<Group>& groups,
                           const Memory* demanded);

}  // namespace flashgrad::detail::fusion
