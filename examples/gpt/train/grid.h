// The runs that --vary and --seeds ask for.
#pragma once

#include "../config/settings.h"

namespace flashgrad::gpt::detail {

struct GridRun {
  std::string name;  ///< for its folder, as in "attention=gated,seed=2"
  Overrides overrides;
};

/// For each combination of the varied values, in the order given, its run with each seed. An own setting is left out of
/// the runs whose model lacks it; `source` is the model that they start from, if any.
std::vector<std::vector<GridRun>> make_grid(const Overrides& shared, const std::vector<std::string>& vary,
                                            int64_t seeds, const std::optional<ModelConfig>& source);

}  // namespace flashgrad::gpt::detail
