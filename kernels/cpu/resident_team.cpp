#include "resident_team.h"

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

thread_local ResidentTeam* current_team = nullptr;
/// In the order of this thread's latest step. They may have been freed since, which does a prefetch no harm.
thread_local std::vector<ResidentTeam::Weight> weights_in_order;

/// Returns once `word` is not `value`. It sleeps if that takes long, since then the cores are probably wanted.
void await_change(const std::atomic<uint32_t>& word, uint32_t value) {
  const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (word.load(std::memory_order_acquire) == value) {
    if (std::chrono::steady_clock::now() > patience) word.wait(value, std::memory_order_acquire);
  }
}

}  // namespace

void ResidentTeam::run([[maybe_unused]] int threads, const std::function<void()>& step) {
#ifdef _OPENMP
  if (threads > 1 && current_team == nullptr) {
    ResidentTeam team;
    std::exception_ptr error;
#pragma omp parallel num_threads(threads)
    if (const int member = omp_get_thread_num(); member > 0) {
      team.serve(member);
    } else {
      team.size_ = omp_get_num_threads();
      current_team = &team;
      try {
        step();
      } catch (...) {
        error = std::current_exception();
      }
      current_team = nullptr;
      team.post({});
    }
    if (error) std::rethrow_exception(error);
    return;
  }
#endif
  step();
}

ResidentTeam* ResidentTeam::current() { return current_team; }

void ResidentTeam::will_read(const void* weight, size_t bytes) {
  if (weights_read_ == weights_in_order.size()) weights_in_order.emplace_back();
  weights_in_order[weights_read_++] = {weight, bytes};
  next_ = weights_read_ < weights_in_order.size() ? weights_in_order[weights_read_] : Weight{};
}

void ResidentTeam::run_parts(int parts, void (*task)(const void*, int), const void* context) {
  const Job job{task, context, parts, next_};
  post(job);
  current_team = nullptr;
  do_share(job, 0);
  current_team = this;
  for (uint32_t left = 0; (left = working_.load(std::memory_order_acquire)) > 0;) await_change(working_, left);
}

void ResidentTeam::post(const Job& job) {
  job_ = job;
  working_.store(size_ - 1, std::memory_order_relaxed);
  ++posted_;
  posted_.notify_all();
}

void ResidentTeam::do_share(const Job& job, int member) const {
  for (int part = member; part < job.parts; part += size_) job.task(job.context, part);
}

void ResidentTeam::serve(int member) {
  // More would push the first of them out of a second-level cache.
  constexpr size_t most_fetched = 512 << 10;
  Weight next;
  size_t fetched = 0;  // of each stream
  for (uint32_t done = 0;; ++done) {
    await_change(posted_, done);
    const Job job = job_;
    if (job.task == nullptr) return;
    do_share(job, member);
    if (--working_ == 0) working_.notify_one();

    if (std::exchange(next, job.next).data != job.next.data) fetched = 0;
    const size_t apart = next.bytes / streams_per_thread, share = apart / size_;
    const char* first = static_cast<const char*>(next.data) + member * share;
    const size_t end = std::min(share, most_fetched / streams_per_thread);
    for (; fetched < end && posted_.load(std::memory_order_relaxed) == done + 1; fetched += 64) {
      for (int stream = 0; stream < streams_per_thread; ++stream)
        __builtin_prefetch(first + stream * apart + fetched, 0, 2);
    }
  }
}

}  // namespace flashgrad::detail::cpu
