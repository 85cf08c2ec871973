// Lets `cat` and `chunk` fuse. An op is cut into the slices that its neighbours work on, which gives it their shape.
#pragma once

#include "op.h"

namespace flashgrad::detail::fusion {

/// Cuts each op that reads a `cat` into its parts, and each op whose result is read only in chunks into those.
void split_into_slices(QueuedOps& ops);

}  // namespace flashgrad::detail::fusion
