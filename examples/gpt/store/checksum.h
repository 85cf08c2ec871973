// The checksums in a run's files. docs/checkpoints.md defines them.
#pragma once

#include <flashgrad/tensor/state_dict.h>

namespace flashgrad::gpt::detail {

/// The CRC-32 of the tensors' names and elements, in hexadecimal.
std::string checksum(const StateDict& tensors);

/// Adds the checksum of all the other entries.
void seal_metadata(std::map<std::string, std::string>& metadata);
/// Throws unless the metadata is as it was sealed.
void check_metadata(const std::map<std::string, std::string>& metadata);

}  // namespace flashgrad::gpt::detail
