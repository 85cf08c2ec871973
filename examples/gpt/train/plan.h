// All that comes before a run's first step: reading the text, settling the settings and making the model.
#pragma once

#include "../data/corpus.h"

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
Plan plan_new_run(const RunOptions& options, Inputs& inputs, Device device, RunObserver& observer);

/// The stored run, with what `options` may change in its settings. If it has nothing left to do, their steps are those
/// that it has taken.
CheckpointInfo with_resumed_settings(const RunOptions& options, CheckpointInfo stored, RunObserver& observer);
/// Throws, saying what differs, unless the texts are still those that the run in `folder` began with.
std::shared_ptr<const Texts> read_same_texts(const std::filesystem::path& folder, const CheckpointInfo& info,
                                             Inputs& inputs, RunObserver& observer);
Plan plan_resumed_run(const RunOptions& options, const CheckpointInfo& info, Inputs& inputs, Device device,
                      RunObserver& observer);

/// `gpt::train`, on inputs that other runs may share.
RunResult train_on(Inputs& inputs, const RunOptions& options, RunObserver& observer);

/// Names the flags that lower the need for memory, with their present values.
std::string memory_advice(const Settings& settings);

}  // namespace flashgrad::gpt::detail
