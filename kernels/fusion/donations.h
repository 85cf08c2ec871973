// Buffer donation: a kernel writes a result over an input that nobody needs afterwards. That saves memory, and on a CPU
// the lines that it writes are in the cache already.
#pragma once

#include "recompute.h"

namespace flashgrad::detail::fusion {

/// While it lives, some of the group's results lie where its inputs do.
class Donations {
 public:
  Donations(const Group& group, const GroupedOps& ops, const std::vector<Fate>& fates);
  ~Donations();
  Donations(const Donations&) = delete;
  Donations& operator=(const Donations&) = delete;

  /// Call once the kernel has run.
  void keep();

 private:
  std::vector<Memory*> takers_;
};

}  // namespace flashgrad::detail::fusion
