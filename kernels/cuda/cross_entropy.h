#pragma once

#include "../backend/arguments.h"

namespace flashgrad::detail::cuda {

/// Backend::cross_entropy, unless `flag`, on the device, is 0. Null stands for a flag that is set.
void cross_entropy_if(const int* flag, const CrossEntropyArgs& args);

}  // namespace flashgrad::detail::cuda
