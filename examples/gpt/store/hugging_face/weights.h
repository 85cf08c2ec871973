// The weights under transformers' names and in its layouts, both ways.
#pragma once

#include <flashgrad/tensor/state_dict.h>

#include <filesystem>

#include "../../model/model_config.h"

namespace flashgrad::gpt::detail {

inline constexpr const char* weights_file = "model.safetensors";

/// model.safetensors, or else the shards that its index names.
std::vector<std::filesystem::path> weight_files(const std::filesystem::path& folder);
/// Under our names and in their stored dtypes. They are read one at a time, so none is held twice for long.
StateDict read_weights(const std::vector<std::filesystem::path>& files, const ModelConfig& config);

/// In float32, for the `exported` configuration of a model that has `own`.
StateDict to_their_layout(const StateDict& weights, const ModelConfig& own, const ModelConfig& exported);

}  // namespace flashgrad::gpt::detail
