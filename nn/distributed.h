// Collectives across the ranks that `mpirun` started. Without `mpirun`, the rank is 0, the world size is 1, and MPI is
// not loaded. Every rank must make the same calls, in the same order, from one thread.
#pragma once

#include "../tensor/tensor.h"

namespace flashgrad::distributed {

/// Connects to the other ranks. Call it before the first use of `cuda`. Each rank takes the GPU with its local rank's
/// number, and its share of the machine's cores unless OMP_NUM_THREADS is set. From then on,
/// `device_info(cpu).memory_bytes` is this rank's share, and a rank that exits with an error ends all of them.
void init();

int rank();
int world_size();

enum class Reduce : unsigned char { sum, mean, max };

/// Combines a floating tensor across ranks, in place and outside the graph, and returns it. A GPU tensor travels by
/// NCCL, also inside a CapturedStep, and a CPU tensor by MPI.
Tensor all_reduce(const Tensor& x, Reduce how = Reduce::sum);
double all_reduce(double value, Reduce how = Reduce::sum);
/// Overwrites `x` with rank 0's values, and returns it.
Tensor broadcast(const Tensor& x);
/// Returns once every rank's host code has reached it.
void barrier();

/// This rank's equal share of the first dimension of a global batch.
Tensor shard(const Tensor& batch);

}  // namespace flashgrad::distributed
