// Communication among ranks: MPI for host memory, and NCCL for GPU memory.
#pragma once

#include <memory>

#include "../backend/arguments.h"

namespace flashgrad::detail {

/// Every rank starts the same operations in the same order, on contiguous views, which they overwrite.
class Collectives {
 public:
  virtual ~Collectives() = default;

  /// For float32 and float64.
  virtual void start_all_reduce(const View& values, Combine combine) = 0;
  /// From rank 0.
  virtual void start_broadcast(const View& values) = 0;
  /// Later kernels see the results of all that was started. On a GPU, it is the stream that waits, not the host.
  virtual void wait() = 0;
};

struct World {
  int rank = 0;
  int size = 1;
  int local_rank = 0;  ///< among the ranks on this machine
  int local_size = 1;
  Collectives* host = nullptr;  ///< null unless an MPI launcher started the process
};

/// This process's rank and the world size. The first call initialises MPI, if a launcher started the process.
const World& world();

/// The entry point of the module that is linked to MPI.
extern "C" void flashgrad_join_mpi(World& world);

namespace cuda {
std::unique_ptr<Collectives> connect(const World& world);
}

}  // namespace flashgrad::detail
