// A LoRA run's changes alone, as PEFT stores them.
#pragma once

#include "../../checkpoint.h"

namespace flashgrad::gpt::detail {

/// Writes the adapter that makes the run's model of the Hugging Face model in `base`, and returns that folder. If
/// `base` is empty, it is the folder that the run started from. Nothing is written unless the run's frozen part is that
/// model.
std::filesystem::path export_adapter(const LoadedAnyModel& run, std::filesystem::path base,
                                     const std::filesystem::path& folder, bool overwrite);

}  // namespace flashgrad::gpt::detail
