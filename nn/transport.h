#pragma once

#include "../kernels/collectives.h"
#include "../kernels/device.h"

namespace flashgrad::detail {

/// What carries tensors on this device between ranks. Null unless an MPI launcher started the process.
Collectives* collectives(const char* op, Device device);

}  // namespace flashgrad::detail
