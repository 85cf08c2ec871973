#pragma once

#include "../kernels/device.h"
#include "../kernels/distributed/collectives.h"

namespace flashgrad::detail {

/// The collectives for tensors on this device: MPI or NCCL. Null unless an MPI launcher started the process.
Collectives* collectives(const char* op, Device device);

}  // namespace flashgrad::detail
