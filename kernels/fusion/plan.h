// Runs a list of queued ops in as few kernels as it can.
#pragma once

#include "op.h"

namespace flashgrad::detail::fusion {

struct RunOptions {
  /// The memory that another kernel is about to read or write. If it is given, other cheap results may be left to be
  /// recomputed.
  const Memory* demanded = nullptr;
  /// Leaves the latest kernels' ops in the list, since more ops may be about to join them.
  bool leaves_the_latest = false;
};

/// Takes the ops that have run out of `ops`. Those whose results will be recomputed move to `recomputations`. If a
/// kernel fails, all that does not depend on it still runs, and then the error is thrown. The rest is dropped, as if
/// the op's own call had thrown.
void run_ops(QueuedOps& ops, const RunOptions& options, QueuedOps& recomputations);

}  // namespace flashgrad::detail::fusion
