#pragma once

#include <algorithm>
#include <atomic>

#include "workspace.h"

namespace flashgrad::detail::cpu {

/// Work stealing over even shares of [0, count). A thread that has finished its own share helps with the next one's,
/// since cores that wait for memory seldom keep in step. Each item must be one thread's whole sum, so that no bit
/// depends on who computes it.
class StealableShares {
 public:
  /// A thread takes `piece` items at a time.
  StealableShares(int64_t count, int parts, int64_t piece) : shares_(parts), parts_(parts), piece_(piece) {
    for (int part = 0; part < parts; ++part) shares_.data()[part] = {count * part / parts, count * (part + 1) / parts};
  }

  /// Calls `body(item)` for each item that falls to this part.
  template <class Body>
  void take(int part, const Body& body) const {
    for (const int owner : {part, (part + 1) % parts_}) {
      const std::atomic_ref next(shares_.data()[owner].next);
      const int64_t end = shares_.data()[owner].end;
      for (int64_t first = 0; (first = next.fetch_add(piece_, std::memory_order_relaxed)) < end;) {
        for (int64_t item = first; item < std::min(first + piece_, end); ++item) body(item);
      }
    }
  }

 private:
  struct alignas(64) Share {
    int64_t next, end;
  };
  Workspace<Share> shares_;
  int parts_;
  int64_t piece_;
};

}  // namespace flashgrad::detail::cpu
