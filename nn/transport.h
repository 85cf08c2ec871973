#pragma once

#include "../kernels/device.h"
#include "../kernels/distributed/collectives.h"

namespace flashgrad::detail {

/// What carries tensors on this device between ranks. Null unless an MPI launcher started the process.
Collectives* collectives(const char* op, Device device);

}  // namespace flashgrad::detail
