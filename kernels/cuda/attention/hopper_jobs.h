// The dynamic tile scheduler of Hopper's persistent kernels. A block stays on its SM, and takes the next job from a
// shared counter whenever it is ready, so the load stays balanced under any mask. The producer fetches jobs ahead of
// the consumers, and passes them on.
#pragma once

#include "../hopper/bands.h"
#include "../hopper/pipeline.h"

namespace flashgrad::detail::cuda::flash {

struct Job {
  int batch, head;
  int part;  ///< of the head's work; negative once there are no more jobs
};

struct JobList {
  Bands order;  ///< with a row for each head, and a column for each part
  int heads;    ///< in a batch
  /// Counts the jobs that were taken after each block's first. It is 0 between kernels, since the last increment wraps
  /// it round. If it is null, blocks take the jobs round-robin, which spares very short jobs the wait for an atomic.
  unsigned* counter;
};

/// In shared memory.
class JobChannel {
 public:
  FG_DEVICE void init() { channel_.init(); }

  /// The producer's first `Lanes` threads call visit(job) for each of the block's jobs.
  template <int Lanes, class Visit>
  FG_DEVICE void produce(const JobList& list, Visit visit) {
    for (unsigned iter = 0;; ++iter) {
      Job job = {0, 0, -1};
      if (is_leader()) {
        channel_.await_free(iter);
        const unsigned jobs = list.order.jobs();
        const unsigned index = iter == 0 || list.counter == nullptr
                                   ? iter * block_count() + block_index()
                                   : block_count() + atomic_increment(list.counter, jobs - 1);
        if (index < jobs) {
          const auto [row, column] = list.order[index];
          job = {static_cast<int>(row) / list.heads, static_cast<int>(row) % list.heads, static_cast<int>(column)};
        }
        jobs_[iter % 2] = job;
        channel_.expect(iter, 0);
      }
      if constexpr (Lanes > 1) job = from_first_lane(job);
      if (job.part < 0) return;
      visit(job);
    }
  }

  /// The same for a consumer. Its threads must meet at a barrier within each visit.
  template <class Visit>
  FG_DEVICE void consume(Visit visit) {
    for (unsigned iter = 0;; ++iter) {
      channel_.await(iter);
      // The shuffle tells the compiler that all lanes have the same job.
      const Job job = from_first_lane(jobs_[iter % 2]);
      if (job.part < 0) return;
      visit(job);
      channel_.release(iter);
    }
  }

 private:
  FG_DEVICE static Job from_first_lane(Job job) {
    return {shuffle(job.batch, 0), shuffle(job.head, 0), shuffle(job.part, 0)};
  }

  Channel<2> channel_;
  Job jobs_[2];
};

}  // namespace flashgrad::detail::cuda::flash
