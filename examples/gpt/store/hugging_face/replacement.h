// Putting a model of several files into a folder, so that a whole model is there whenever the writer stops.
#pragma once

#include <filesystem>
#include <functional>

namespace flashgrad::gpt::detail {

/// `write` fills an empty folder, whose files then take the place of all those of the model in `folder`. Files that
/// are no part of a model stay.
void replace_model(const std::filesystem::path& folder, bool overwrite,
                   const std::function<void(const std::filesystem::path&)>& write);

/// The folder itself, or the new model's whole copy if its writer stopped while the files changed places.
std::filesystem::path whole_model_in(const std::filesystem::path& folder);

}  // namespace flashgrad::gpt::detail
