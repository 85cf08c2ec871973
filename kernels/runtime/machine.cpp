#include "machine.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <string>

namespace flashgrad::detail {
namespace {

// A file is absent, or holds "max" or -1, where there is no limit.
void tighten(Allowance& allowance, const std::filesystem::path& group) {
  for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
    int64_t bytes = 0;
    if (std::ifstream(group / file) >> bytes) allowance.memory_bytes = std::min(allowance.memory_bytes, bytes);
  }
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota > 0 && period > 0) {
    allowance.cores = static_cast<int>(std::min<int64_t>(allowance.cores, (quota + period - 1) / period));
  }
}

std::atomic<int> ranks_on_machine = 1;

int64_t machine_memory() {
  const int64_t physical = static_cast<int64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  return std::min(physical, cgroup_allowance().memory_bytes);
}

}  // namespace

Allowance cgroup_allowance(const std::filesystem::path& root) {
  Allowance allowance;
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is "id:controllers:path". Version 1 mounts a folder for each list of controllers.
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    std::filesystem::path group = root / "sys/fs/cgroup" / controllers;
    tighten(allowance, group);
    for (const auto& step : std::filesystem::path(path).relative_path()) tighten(allowance, group /= step);
  }
  return allowance;
}

int64_t memory_limit() { return std::min(machine_memory(), address_space()); }

int64_t memory_share() {
  static const int64_t of_machine = machine_memory();
  return std::min(of_machine / ranks_on_machine, address_space());
}

void share_memory_among(int ranks) { ranks_on_machine = ranks; }

int64_t address_space() {
  rlim_t limit = std::numeric_limits<int64_t>::max();
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    rlimit set{};
    if (getrlimit(resource, &set) == 0) limit = std::min(limit, set.rlim_cur);
  }
  return static_cast<int64_t>(limit);
}

bool address_space_is_limited() { return address_space() < std::numeric_limits<int64_t>::max(); }

bool address_space_fits(size_t bytes) {
  if (!address_space_is_limited()) return true;
  void* probe = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return probe != MAP_FAILED && munmap(probe, bytes) == 0;
}

int machine_cores() { return std::min(static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)), cgroup_allowance().cores); }

}  // namespace flashgrad::detail
