// Exports a LoRA run's factors as a PEFT adapter.
#pragma once

#include "../../checkpoint.h"

namespace flashgrad::gpt::detail {

/// Writes the run's adapter for the Hugging Face model in `base`, and returns that base folder. An empty `base` means
/// the folder that the run started from. Nothing is written unless the run's frozen weights equal that model's.
std::filesystem::path export_adapter(const LoadedAnyModel& run, std::filesystem::path base,
                                     const std::filesystem::path& folder, bool overwrite);

}  // namespace flashgrad::gpt::detail
