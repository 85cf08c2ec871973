// A thread pool for decoding. A token's kernels take microseconds each, and between them the calling thread dispatches
// ops while the memory idles. So for one step, OpenMP's other threads spin in a loop of ours, and meanwhile prefetch
// the weight that comes next.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace flashgrad::detail::cpu {

/// How many parts of a weight each thread reads side by side. They lie far apart, since the memory serves several
/// streams faster than one.
inline constexpr int streams_per_thread = 4;

class SpinningPool {
 public:
  /// Runs `step` on the calling thread, with a pool of at most `threads` for its kernels.
  static void run(int threads, const std::function<void()>& step);
  /// Null outside such a step, and inside its kernels.
  static SpinningPool* current();

  /// As `run_parts`, for a task that does not throw.
  void run_parts(int parts, void (*task)(const void*, int), const void* context);
  /// Announces that the next kernel reads this weight. The pool then prefetches the one that followed it in the last
  /// step.
  void will_read(const void* weight, size_t bytes);

  struct Weight {
    const void* data = nullptr;
    size_t bytes = 0;
  };

 private:
  struct Job {
    void (*task)(const void*, int) = nullptr;  ///< null stops the pool
    const void* context = nullptr;
    int parts = 0;
    Weight next;
  };

  void post(const Job& job);
  void do_share(const Job& job, int thread) const;
  void serve(int thread);

  alignas(64) std::atomic<uint32_t> posted_ = 0;
  int size_ = 1;
  Job job_;
  alignas(64) std::atomic<uint32_t> working_ = 0;
  alignas(64) size_t weights_read_ = 0;
  Weight next_;
};

}  // namespace flashgrad::detail::cpu
