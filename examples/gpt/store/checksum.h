#pragma once

#include <flashgrad/tensor/state_dict.h>

namespace flashgrad::gpt::detail {

/// The CRC-32 of each tensor's name and then its elements, in the order of the names, as eight hexadecimal digits.
/// float64 is taken as it is, other reals as float32, and the rest as int64.
std::string checksum(const StateDict& tensors);

}  // namespace flashgrad::gpt::detail
