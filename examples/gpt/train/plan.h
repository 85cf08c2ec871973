// All that comes before a run's first step: reading the text, settling the settings and making the model.
#pragma once

#include "corpus.h"

namespace flashgrad::gpt::detail {

struct Plan {
  CheckpointInfo info;
  std::unique_ptr<LanguageModel> model;
  Corpus corpus;
};

std::vector<std::string> absolute_paths(const std::vector<std::string>& paths);

/// Applies the settings that hold for the whole process, and readies the device.
Device prepare_hardware(const Settings& settings);

/// From scratch, or from `options.init_from`.
Plan plan_new_run(const RunOptions& options, Device device, RunObserver& observer);

/// The stored settings, with what `options` may change in them. If the run has nothing left to do, their steps are
/// those that it has taken.
Settings resumed_settings(const RunOptions& options, const CheckpointInfo& stored, RunObserver& observer);
Plan plan_resumed_run(const RunOptions& options, const CheckpointInfo& info, Device device, RunObserver& observer);

/// Names the flags that lower the need for memory, with their present values.
std::string memory_advice(const Settings& settings);

}  // namespace flashgrad::gpt::detail
