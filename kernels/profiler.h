#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device.h"

namespace flashgrad {

/// The totals of one kind of kernel call.
struct ProfileEntry {
  std::string name;  ///< as in "matmul bfloat16 [4096 x 384] [384 x 1536]"
  Device device = cpu;
  int64_t calls = 0;
  double seconds = 0;
  double flops = 0;  ///< for matmuls and attention only; tiles that a variant's mask skips count as done
  double bytes = 0;  ///< each operand once, which is the least that must move
};

/// While it lives, the calling thread's kernels are timed, and on a GPU marked as NVTX ranges. A CapturedStep then
/// runs as a plain call, so that its kernels can be told apart. Profilers nest, and the newest one counts.
class Profiler {
 public:
  [[nodiscard("it times ops only while it lives, so give it a name")]] Profiler();
  ~Profiler();
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;

  /// What has run so far, slowest first. It waits for a GPU.
  std::vector<ProfileEntry> entries() const;
  /// The same, split by the op that the program called, as in "softmax backward: mul float32".
  std::vector<ProfileEntry> entries_by_op() const;
  /// Those as text, with each entry's share of the time, FLOP/s and bytes/s. Calls and times are divided by `steps`. On
  /// a GPU, the times come from events between kernels, so a very short kernel is charged for its launch too.
  std::string table(int64_t steps = 1) const;

  struct Log;

 private:
  std::unique_ptr<Log> log_;
};

}  // namespace flashgrad
