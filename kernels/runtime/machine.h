// What the host lets this process use.
#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>

namespace flashgrad::detail {

struct Allowance {
  int64_t memory_bytes = std::numeric_limits<int64_t>::max();
  int cores = std::numeric_limits<int>::max();  ///< a quota of CPU time, rounded up
};

/// The tightest limits of this process's control groups and of their ancestors, in either version. `root` holds proc/
/// and sys/.
Allowance cgroup_allowance(const std::filesystem::path& root = "/");

/// The least of the physical memory, the control groups' limits and `ulimit`'s.
int64_t memory_limit();
/// The same, but with this process's share of the first two, which hold for all the ranks on the machine.
int64_t memory_share();
void share_memory_among(int ranks);

/// What `ulimit -v` and `-d` allow, in bytes.
int64_t address_space();
bool address_space_is_limited();
/// Whether that limit allows mapping `bytes` more.
bool address_space_fits(size_t bytes);

/// The cores of the whole machine that the control groups allow, regardless of this process's affinity.
int machine_cores();

}  // namespace flashgrad::detail
