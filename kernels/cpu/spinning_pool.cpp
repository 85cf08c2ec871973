#include "spinning_pool.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <utility>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace flashgrad::detail::cpu {
namespace {

thread_local SpinningPool* current_pool = nullptr;
/// The weights that this thread's latest step read, in order. They may have been freed since, which does a prefetch no
/// harm.
thread_local std::vector<SpinningPool::Weight> weights_in_order;

/// Spins until `word` is not `value`. It sleeps if that takes long, since other programs then probably need the cores.
void await_change(const std::atomic<uint32_t>& word, uint32_t value) {
  const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (word.load(std::memory_order_acquire) == value) {
    if (std::chrono::steady_clock::now() > patience) word.wait(value, std::memory_order_acquire);
  }
}

}  // namespace

void SpinningPool::run([[maybe_unused]] int threads, const std::function<void()>& step) {
#ifdef _OPENMP
  if (threads > 1 && current_pool == nullptr) {
    SpinningPool pool;
    std::exception_ptr error;
#pragma omp parallel num_threads(threads)
    if (const int thread = omp_get_thread_num(); thread > 0) {
      pool.serve(thread);
    } else {
      pool.size_ = omp_get_num_threads();
      current_pool = &pool;
      try {
        step();
      } catch (...) {
        error = std::current_exception();
      }
      current_pool = nullptr;
      pool.post({});
    }
    if (error) std::rethrow_exception(error);
    return;
  }
#endif
  step();
}

SpinningPool* SpinningPool::current() { return current_pool; }

void SpinningPool::will_read(const void* weight, size_t bytes) {
  if (weights_read_ == weights_in_order.size()) weights_in_order.emplace_back();
  weights_in_order[weights_read_++] = {weight, bytes};
  next_ = weights_read_ < weights_in_order.size() ? weights_in_order[weights_read_] : Weight{};
}

void SpinningPool::run_parts(int parts, void (*task)(const void*, int), const void* context) {
  const Job job{task, context, parts, next_};
  post(job);
  current_pool = nullptr;
  do_share(job, 0);
  current_pool = this;
  for (uint32_t left = 0; (left = working_.load(std::memory_order_acquire)) > 0;) await_change(working_, left);
}

void SpinningPool::post(const Job& job) {
  job_ = job;
  working_.store(size_ - 1, std::memory_order_relaxed);
  ++posted_;
  posted_.notify_all();
}

void SpinningPool::do_share(const Job& job, int thread) const {
  for (int part = thread; part < job.parts; part += size_) job.task(job.context, part);
}

void SpinningPool::serve(int thread) {
  // Prefetching more would evict the first bytes from a second-level cache.
  constexpr size_t most_fetched = 512 << 10;
  Weight next;
  size_t fetched = 0;  // of each stream
  for (uint32_t done = 0;; ++done) {
    await_change(posted_, done);
    const Job job = job_;
    if (job.task == nullptr) return;
    do_share(job, thread);
    if (--working_ == 0) working_.notify_one();

    if (std::exchange(next, job.next).data != job.next.data) fetched = 0;
    const size_t apart = next.bytes / streams_per_thread, share = apart / size_;
    const char* first = static_cast<const char*>(next.data) + thread * share;
    const size_t end = std::min(share, most_fetched / streams_per_thread);
    for (; fetched < end && posted_.load(std::memory_order_relaxed) == done + 1; fetched += 64) {
      for (int stream = 0; stream < streams_per_thread; ++stream)
        __builtin_prefetch(first + stream * apart + fetched, 0, 2);
    }
  }
}

}  // namespace flashgrad::detail::cpu
