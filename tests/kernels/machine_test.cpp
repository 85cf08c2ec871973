// Unusual hosts: control groups, very many threads, fork, and limits on the address space.
#include <flashgrad/kernels/runtime/machine.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "testing.h"

namespace flashgrad::test {
namespace {

detail::Allowance allowance_of(const std::map<std::string, std::string>& files) {
  const ScratchFolder root;
  for (const auto& [name, content] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    write_file(root / name, content);
  }
  return detail::cgroup_allowance(root.path());
}

TEST(ControlGroups, AreReadInBothVersionsWithTheirAncestors) {
  const detail::Allowance nested = allowance_of({{"proc/self/cgroup", "0::/jobs/mine\n"},
                                                 {"sys/fs/cgroup/jobs/memory.max", "1000\n"},
                                                 {"sys/fs/cgroup/jobs/cpu.max", "max 100000\n"},
                                                 {"sys/fs/cgroup/jobs/mine/memory.max", "max\n"},
                                                 {"sys/fs/cgroup/jobs/mine/cpu.max", "250000 100000\n"}});
  EXPECT_EQ(std::pair(nested.memory_bytes, nested.cores), std::pair(int64_t{1000}, 3));
  const detail::Allowance old = allowance_of({{"proc/self/cgroup", "4:memory:/job\n3:cpu,cpuacct:/job\n"},
                                              {"sys/fs/cgroup/memory/job/memory.limit_in_bytes", "2000\n"},
                                              {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n"},
                                              {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"}});
  EXPECT_EQ(std::pair(old.memory_bytes, old.cores), std::pair(int64_t{2000}, 1));
  EXPECT_EQ(allowance_of({}).cores, detail::Allowance().cores);
}

TEST(Host, MultipliesOnMoreThreadsThanOpenBlasWasBuiltFor) {
  const int before = num_threads();
  set_num_threads(192);
  const Tensor result = matmul(ones({192 * 32, 256}), ones({256, 256}));
  set_num_threads(before);
  EXPECT_EQ(std::pair(min(result).item(), max(result).item()), std::pair(256.0, 256.0));
}

TEST(Host, RunsOpsInAChildAfterFork) {
  const Tensor x = ones({300, 300});
  const auto total = [&] { return mean(matmul(x, x + 1)).item(); };
  ASSERT_EQ(total(), 600);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(total() == 600 ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

/// Ends the process, with 0 if matmuls on many threads are right under a limit of 512 MiB more than is mapped now.
[[noreturn]] void multiply_under_a_limit() {
  const rlim_t bytes = std::stoull(read_file("/proc/self/statm")) * sysconf(_SC_PAGESIZE) + (512 << 20);
  const rlimit limit{bytes, bytes};
  setrlimit(RLIMIT_AS, &limit);
  bool right = true;
  for (const int threads : {16, 128}) {
    set_num_threads(threads);
    const Tensor x = ones({threads * 64, 128}, {bfloat16});
    right = right && min(matmul(x, ones({128, 128}, {bfloat16}))).item() == 128;
  }
  // The threads have left most of it to tensors.
  _exit(right && empty({256 << 20}, {uint8}).defined() ? 0 : 1);
}

TEST(Host, ThreadsFitALimitOnTheAddressSpace) {
#ifndef __x86_64__
  GTEST_SKIP() << "other processors are tested under QEMU, which ignores the limit";
#endif
  if (sanitized) GTEST_SKIP() << "a sanitizer cannot work under such a limit";
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a fresh process, in which no thread has started
  EXPECT_EXIT(multiply_under_a_limit(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace flashgrad::test
