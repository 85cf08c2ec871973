// Collectives on MPI, and its shutdown. A rank that exits tells the others, so that none waits for it for ever. MPI's
// own errors end all ranks with MPI's message.
#include <fmt/format.h>
#include <mpi.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "../error.h"
#include "collectives.h"

namespace flashgrad::detail {
namespace {

constexpr int64_t most_per_call = 1 << 30;  // MPI counts in int
constexpr std::chrono::seconds grace_after_failure(3);

class MpiCollectives final : public Collectives {
 public:
  MpiCollectives(int rank, int size) : rank_(rank), size_(size) { MPI_Comm_dup(MPI_COMM_WORLD, &ranks_); }

  void start_all_reduce(const View& values, Combine combine) override {
    MPI_Datatype type = values.dtype == float32 ? MPI_FLOAT : MPI_DOUBLE;
    MPI_Op op = combine == Combine::sum ? MPI_SUM : combine == Combine::max ? MPI_MAX : MPI_MIN;
    start(values.data, values.numel(), element_size(values.dtype), [&](void* data, int count, MPI_Request* request) {
      MPI_Iallreduce(MPI_IN_PLACE, data, count, type, op, ranks_, request);
    });
  }

  void start_broadcast(const View& values) override {
    start(values.data, values.bytes(), 1,
          [&](void* data, int count, MPI_Request* request) { MPI_Ibcast(data, count, MPI_BYTE, 0, ranks_, request); });
  }

  void wait() override {
    while (!finished()) {
      receive_farewells();
      for (const Farewell& farewell : farewells_) {
        if (farewell.operations >= operations_) continue;
        throw Error(fmt::format("distributed: rank {} has exited with status {}, while rank {} waits for it",
                                farewell.rank, farewell.status, rank_));
      }
      std::this_thread::yield();
    }
  }

  /// After a failure, the other ranks get a moment to finish what they are writing and to exit by themselves.
  void leave(int status) {
    std::fflush(nullptr);
    const Farewell own{rank_, status, operations_};
    for (int other = 0; other < size_; ++other) {
      if (other != rank_) MPI_Send(&own, sizeof own, MPI_BYTE, other, 0, ranks_);
    }
    const auto deadline = std::chrono::steady_clock::now() + grace_after_failure;
    const bool failed = status != 0 || !finished();
    const auto all_left = [&] { return static_cast<int>(farewells_.size()) == size_ - 1; };
    while (!all_left() && (!failed || std::chrono::steady_clock::now() < deadline)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      receive_farewells();
    }
    // mpirun may crash if it is aborted while a rank waits in MPI_Finalize. After a failure that left the ranks out of
    // step, one of them is probably stuck, so none calls it.
    bool in_step = true;
    bool all_succeeded = status == 0;
    for (const Farewell& other : farewells_) {
      in_step = in_step && other.operations == operations_;
      all_succeeded = all_succeeded && other.status == 0;
    }
    const bool idle = finished();
    if (all_left() && idle && (in_step || all_succeeded)) {
      MPI_Finalize();
      return;
    }
    if (status != 0 || !idle) {
      fmt::print(stderr, "flashgrad: rank {} of {} has failed, which ends the job\n", rank_, size_);
    }
    const int failure = status != 0 ? status : EXIT_FAILURE;
    if (!all_left()) MPI_Abort(MPI_COMM_WORLD, failure);
    std::_Exit(failure);
  }

 private:
  struct Farewell {
    int rank;
    int status;
    int64_t operations;  ///< that it took part in
  };

  template <class Call>
  void start(void* data, int64_t count, int element_bytes, Call call) {
    for (int64_t first = 0; first < count; first += most_per_call, ++operations_) {
      call(static_cast<char*>(data) + first * element_bytes, static_cast<int>(std::min(most_per_call, count - first)),
           &pending_.emplace_back());
    }
    finished();
  }

  // Polling is also what makes MPI move data.
  bool finished() {
    int done = 0;
    MPI_Testall(static_cast<int>(pending_.size()), pending_.data(), &done, MPI_STATUSES_IGNORE);
    if (done != 0) pending_.clear();
    return done != 0;
  }

  void receive_farewells() {
    int arrived = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, 0, ranks_, &arrived, MPI_STATUS_IGNORE);
    if (arrived == 0) return;
    MPI_Recv(&farewells_.emplace_back(), sizeof(Farewell), MPI_BYTE, MPI_ANY_SOURCE, 0, ranks_, MPI_STATUS_IGNORE);
  }

  int rank_;
  int size_;
  MPI_Comm ranks_ = MPI_COMM_NULL;
  std::vector<MPI_Request> pending_;
  int64_t operations_ = 0;
  std::vector<Farewell> farewells_;
};

MpiCollectives* collectives = nullptr;

void leave_at_exit() {
#ifdef __GLIBC__
  on_exit([](int status, void* /*unused*/) { collectives->leave(status); }, nullptr);
#else
  std::atexit([] { collectives->leave(0); });
#endif
}

}  // namespace

void flashgrad_join_mpi(World& world) {
  // A program that has started MPI itself also ends it.
  int started = 0;
  int threading = 0;
  MPI_Initialized(&started);
  if (started == 0) MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threading);
  MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world.size);

  MPI_Comm machine = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, world.rank, MPI_INFO_NULL, &machine);
  MPI_Comm_rank(machine, &world.local_rank);
  MPI_Comm_size(machine, &world.local_size);
  MPI_Comm_free(&machine);

  world.host = collectives = new MpiCollectives(world.rank, world.size);
  if (started == 0) leave_at_exit();
}

}  // namespace flashgrad::detail
