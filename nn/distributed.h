// The processes of a job that `mpirun` started. A program that was started otherwise is a job of one, and loads no MPI.
// Every rank must make the same calls here, in the same order, from one thread.
#pragma once

#include "../tensor/tensor.h"

namespace flashgrad::distributed {

/// Joins the job, and gives this process its own GPU and its share of the machine's cores. Call it before the first use
/// of `cuda`. From then on, a rank that exits with an error ends the whole job.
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
void barrier();

/// This rank's equal share of the first dimension of a global batch.
Tensor shard(const Tensor& batch);

}  // namespace flashgrad::distributed
