// A Hopper block stays on its multiprocessor, and takes the next job whenever it is ready for one. So a mask may make
// jobs of any length. The producer takes them, ahead of the consumers, and passes them on.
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
  /// Counts the jobs that were taken after each block's first. It is 0 between kernels, as the last turn wraps it
  /// round. Without one, blocks take the jobs in rotation, which spares very short jobs the wait for an atomic.
  unsigned* counter;
};

/// In shared memory.
class JobChannel {
 public:
  FG_DEVICE void init() { channel_.init(); }

  /// The producer's first `Lanes` threads call visit(job) for each of the block's jobs.
  template <int Lanes, class Visit>
  FG_DEVICE void produce(const JobList& list, Visit visit) {
    for (unsigned turn = 0;; ++turn) {
      Job job = {0, 0, -1};
      if (is_leader()) {
        channel_.await_free(turn);
        const unsigned jobs = list.order.jobs();
        const unsigned index = turn == 0 || list.counter == nullptr
                                   ? turn * block_count() + block_index()
                                   : block_count() + atomic_increment(list.counter, jobs - 1);
        if (index < jobs) {
          const auto [row, column] = list.order[index];
          job = {static_cast<int>(row) / list.heads, static_cast<int>(row) % list.heads, static_cast<int>(column)};
        }
        jobs_[turn % 2] = job;
        channel_.expect(turn, 0);
      }
      if constexpr (Lanes > 1) job = from_first_lane(job);
      if (job.part < 0) return;
      visit(job);
    }
  }

  /// The same for a consumer. Its threads must meet at a barrier within each visit.
  template <class Visit>
  FG_DEVICE void consume(Visit visit) {
    for (unsigned turn = 0;; ++turn) {
      channel_.await(turn);
      // The shuffle tells the compiler that all lanes have the same job.
      const Job job = from_first_lane(jobs_[turn % 2]);
      if (job.part < 0) return;
      visit(job);
      channel_.release(turn);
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
