// private.safetensors: the paths, fingerprints and item hashes of the user's data. It is a separate file, so that the
// checkpoints can be shared without it.
#pragma once

#include <flashgrad/tensor/state_dict.h>

#include "../checkpoint.h"
#include "../data/corpus.h"

namespace flashgrad::gpt::detail {

constexpr const char* private_file_name = "private.safetensors";

void save_private_file(const std::filesystem::path& folder, const CheckpointInfo& info, const KnownItems& items);

/// Fills in the paths and the text's fingerprints, if the run's private file is beside `checkpoint`.
void add_private_info(const std::filesystem::path& checkpoint, CheckpointInfo& info);
KnownItems read_known_items(const std::filesystem::path& checkpoint);
/// Whether the checkpoint is of a format from before the private file.
bool holds_private_data(const std::filesystem::path& checkpoint);

/// The CRC-32 of the tensors' names and elements, in hexadecimal.
std::string checksum(const StateDict& tensors);

/// Adds the checksum of all the other entries.
void seal_metadata(std::map<std::string, std::string>& metadata);
/// Throws unless the metadata is as it was sealed.
void check_metadata(const std::map<std::string, std::string>& metadata);

}  // namespace flashgrad::gpt::detail
