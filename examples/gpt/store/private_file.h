// What a run knows of its user's files. It lies beside the checkpoints, so that those can be passed on without it.
#pragma once

#include "../checkpoint.h"

namespace flashgrad::gpt::detail {

constexpr const char* private_file_name = "private.safetensors";

/// Of a run's items, and those of the runs that it started from. Each is undefined if there are none.
struct KnownItems {
  Tensor all;      ///< the sorted `item_hash`es that count as copies
  Tensor trained;  ///< those of them that were trained on
  /// How many training items begin with each token, where no start token lets the model learn that.
  Tensor first_tokens;
};

void save_private_file(const std::filesystem::path& folder, const CheckpointInfo& info, const KnownItems& items);

/// Fills in the paths and the text's fingerprints, if the run's private file is beside `checkpoint`.
void add_private_info(const std::filesystem::path& checkpoint, CheckpointInfo& info);
KnownItems read_known_items(const std::filesystem::path& checkpoint);
/// Whether the checkpoint is of a format from before the private file.
bool holds_private_data(const std::filesystem::path& checkpoint);

}  // namespace flashgrad::gpt::detail
