#include "parallel.h"

#include <malloc.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <utility>

#include "../check.h"
#include "../runtime/machine.h"
#include "../runtime/runtime.h"
#include "../runtime/subnormals.h"
#include "spinning_pool.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace flashgrad {
namespace {

constexpr int most_threads = 1024;

std::atomic<int>& thread_count() {
#ifdef _OPENMP
  static std::atomic<int> count =
      std::min({omp_get_max_threads(), most_threads,
                std::getenv("OMP_NUM_THREADS") != nullptr ? most_threads : detail::cgroup_allowance().cores});
#else
  static std::atomic<int> count = 1;
#endif
  return count;
}

/// A child of `fork` has none of its parent's threads, and OpenMP would wait for them for ever.
bool threads_lost_in_fork() {
  static std::atomic<bool> forked = false;
  static const int watching = pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return watching == 0 && forked;
}

/// How many threads may run at once. Under `ulimit -v`, memory that a thread only reserves counts in full: its stack,
/// and 64 MiB for a malloc arena. So threads then share one arena, and their stacks get an eighth of the limit.
int thread_limit() {
  static const int count = [] {
    if (!detail::address_space_is_limited()) return most_threads;
#ifdef M_ARENA_MAX
    mallopt(M_ARENA_MAX, 1);
#endif
    pthread_attr_t defaults;
    size_t stack_bytes = 1;
    pthread_attr_init(&defaults);
    pthread_attr_getstacksize(&defaults, &stack_bytes);
    pthread_attr_destroy(&defaults);
    return static_cast<int>(std::min<size_t>(1 + detail::address_space() / 8 / stack_bytes, most_threads));
  }();
  return count;
}

using Clock = std::chrono::steady_clock;

/// OpenMP's threads spin while they wait. When other programs keep the cores busy, the thread that they wait for is off
/// its core, and an op of microseconds takes a whole time slice. So this tracks the time that threading has saved, and
/// when that goes negative, the calling thread runs all parts itself for a while. The results are the same either way.
class ThreadingGain {
 public:
  bool allows_threads(Clock::time_point now) const { return now >= alone_until_; }

  void record(Clock::duration alone, Clock::duration together, Clock::time_point now) {
    saved_ = std::min<Clock::duration>(saved_ + alone - together, most_saved);
    if (saved_.count() >= 0) return;
    alone_until_ = now + std::min<Clock::duration>(-10 * saved_, longest_alone);
    saved_ = {};
  }

 private:
  static constexpr std::chrono::milliseconds most_saved{100};
  static constexpr std::chrono::milliseconds longest_alone{200};
  Clock::duration saved_ = most_saved;
  Clock::time_point alone_until_;
};

thread_local ThreadingGain gain;
thread_local bool has_shared_work = false;

/// What the parts of one call report.
struct Outcome {
  void took(Clock::duration time) {
    for (Clock::duration least = quickest; time < least && !quickest.compare_exchange_weak(least, time);) {
    }
  }
  /// Keeps the error of the lowest part, whichever failed first.
  void fail(int part) {
    const std::lock_guard lock(mutex);
    if (error && failed_part < part) return;
    error = std::current_exception();
    failed_part = part;
  }

  std::atomic<Clock::duration> quickest = Clock::duration::max();
  std::mutex mutex;
  std::exception_ptr error;
  int failed_part = 0;
};

}  // namespace

void set_num_threads(int count) {
  detail::check(count >= 1 && count <= most_threads, "set_num_threads: the count must be from 1 to {}, not {}",
                most_threads, count);
  thread_count() = count;
}

int num_threads() { return thread_count(); }

void detail::cpu::with_spinning_pool(const std::function<void()>& step) {
  const Clock::time_point start = Clock::now();
  // If the last step ran all its kernels on one thread, as a small model does, no pool is started.
  const bool uses_pool = std::exchange(has_shared_work, false) && !threads_lost_in_fork() && gain.allows_threads(start);
  Clock::duration in_step{};
  SpinningPool::run(uses_pool ? std::min(num_threads(), thread_limit()) : 1, [&] {
    const Clock::time_point begun = Clock::now();
    step();
    in_step = Clock::now() - begun;
  });
  // Starting and stopping the pool counts as time lost, and takes long if the cores are busy.
  const Clock::time_point end = Clock::now();
  if (uses_pool) gain.record(in_step, end - start, end);
}

detail::cpu::LibraryThreads::LibraryThreads(int count)
    : count_(threads_lost_in_fork() ? 1 : std::min(count, thread_limit())) {
#ifdef _OPENMP
  before_ = omp_get_max_threads();
  omp_set_num_threads(count_);
#endif
}

detail::cpu::LibraryThreads::~LibraryThreads() {
#ifdef _OPENMP
  omp_set_num_threads(before_);
#endif
}

void detail::cpu::run_parts(int parts, void (*task)(const void*, int), const void* context) {
  has_shared_work = true;
  const Clock::time_point start = Clock::now();
  if (threads_lost_in_fork() || !gain.allows_threads(start)) {
    for (int part = 0; part < parts; ++part) task(context, part);
    return;
  }

  Outcome outcome;
  const auto run = [&outcome, task, context](int part) {
    const Clock::time_point begun = Clock::now();
    try {
      const KeepSubnormals exact;
      task(context, part);
    } catch (...) {
      outcome.fail(part);
    }
    outcome.took(Clock::now() - begun);
  };
  if (SpinningPool* pool = SpinningPool::current()) {
    pool->run_parts(parts, call_part<decltype(run)>, &run);
  } else {
    // The thread count stays fixed, because OpenMP ends and restarts threads whenever it changes.
#pragma omp parallel for num_threads(std::min(num_threads(), thread_limit())) schedule(static, 1)
    for (int part = 0; part < parts; ++part) run(part);
  }
  // Estimates the serial time: parts are about equal, and the quickest is the least likely to have been interrupted.
  const Clock::time_point end = Clock::now();
  gain.record(parts * outcome.quickest.load(), end - start, end);
  if (outcome.error) std::rethrow_exception(outcome.error);
}

}  // namespace flashgrad
