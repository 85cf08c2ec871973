// Runs a list of queued ops in as few kernels as it can.
#pragma once

#include "op.h"

namespace flashgrad::detail::fusion {

struct RunOptions {
  /// What another kernel is about to read or write. If it is given, cheap results elsewhere may become recipes.
  const Memory* demanded = nullptr;
  /// Leaves the latest kernels' ops in the list, since more ops may be about to join them.
  bool leaves_the_latest = false;
};

/// Takes the ops that have run out of `ops`. Those that become recipes move to `recipes`. If a kernel fails, all that
/// does not depend on it still runs, and then the error is thrown. The rest is dropped, as if the op's own call had
/// thrown.
void run_ops(QueuedOps& ops, const RunOptions& options, QueuedOps& recipes);

}  // namespace flashgrad::detail::fusion
