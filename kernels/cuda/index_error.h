// A kernel cannot throw. One that meets a bad index clamps it and leaves a report, which the next synchronisation
// throws.
#pragma once

#include "platform.h"

namespace flashgrad::detail::cuda {

struct IndexReport {
  int raised;
  const char* op;  ///< a host address, which only the host reads
  int64_t index;
  int64_t size;
};

struct IndexGuard {
  IndexReport* report;
  const char* op;

  /// `index` if it is in [0, size), and otherwise 0.
  FG_DEVICE int64_t operator()(int64_t index, int64_t size) const {
    if (index >= 0 && index < size) return index;
    if (atomic_compare_swap(&report->raised, 0, 1) == 0) {
      report->op = op;
      report->index = index;
      report->size = size;
    }
    return 0;
  }
};

#ifndef __CUDACC_RTC__
/// `op` must be a string literal.
IndexGuard index_guard(const char* op);
#endif

}  // namespace flashgrad::detail::cuda
