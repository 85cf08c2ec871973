// config.json, to and from our configuration.
#pragma once

#include "../../model/model_config.h"
#include "files.h"

namespace flashgrad::gpt::detail {

/// A field that is left out has transformers' default.
ModelConfig config_from_json(const Json& json);

/// A configuration that gives the same results and that a layout can hold, and its config.json but for the tokens' ids.
/// `original` is what remains of the config.json that the model came with. Throws with what cannot be expressed.
std::pair<ModelConfig, Json> config_for_export(ModelConfig config, const Json& original);

}  // namespace flashgrad::gpt::detail
