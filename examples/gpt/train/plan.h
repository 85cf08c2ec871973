// All that comes before a run's first step: reading the text, settling the settings and making the model.
#pragma once

#include "../data/corpus.h"
#include "../run.h"
#include "../store/private_file.h"

namespace flashgrad::gpt::detail {

// What runs read, in inputs.cpp.

/// The model that a run starts from.
struct SourceModel : LoadedAnyModel {
  KnownItems items;
  std::string digest;  ///< of its weights
};

/// A sweep's runs share one, so that each input is read once, and all of them get the same.
class Inputs {
 public:
  explicit Inputs(bool shared = false) : shared_(shared) {}

  bool is_shared() const { return shared_; }

  /// Those that the settings name. It leaves out the run's own folder or its sweep's, and any validation text that
  /// lies among the training text, and tells the observer. `digest` is what a stored run expects.
  std::shared_ptr<const Texts> texts(const Settings& settings, const std::string& encoding,
                                     const std::filesystem::path& run_folder, RunObserver& observer,
                                     const std::string& digest = "");
  /// Null for an empty path.
  std::shared_ptr<const SourceModel> source(const std::filesystem::path& path);

 private:
  bool shared_;
  std::map<std::pair<std::string, std::string>, std::shared_ptr<const Texts>> texts_;  ///< by --encoding and --items
  std::shared_ptr<const SourceModel> source_;
};

/// Throws in every process, naming the first whose `value` is not rank 0's.
void check_ranks_agree(const std::string& what, const std::string& value);
/// But for the device and the threads.
void check_ranks_agree(const Settings& settings);

/// By path. Empty past 10,000 files.
std::map<std::string, std::string> file_fingerprints(const Texts& texts);
/// Throws, saying what differs, unless the texts are still those that the run in `folder` began with.
std::shared_ptr<const Texts> read_same_texts(const std::filesystem::path& folder, const CheckpointInfo& info,
                                             Inputs& inputs, RunObserver& observer);
/// `differences` is as in "; new: a.txt", or empty.
Error changed_text(const Texts& texts, const std::string& differences, const std::filesystem::path& folder);
std::vector<std::string> absolute_paths(const std::vector<std::string>& paths);

// What is made of that, in plan.cpp.

struct Plan {
  CheckpointInfo info;
  std::unique_ptr<LanguageModel> model;
  Corpus corpus;
};

/// Applies the settings that hold for the whole process, and readies the device.
Device prepare_hardware(const Settings& settings);
/// From scratch, or from `options.init_from`. `settings` has the options' overrides on it, and nothing else.
Plan plan_new_run(const RunOptions& options, Settings settings, Inputs& inputs, Device device, RunObserver& observer);
/// The stored run, with what `options` may change in its settings. If it has nothing left to do, their steps are those
/// that it has taken.
CheckpointInfo with_resumed_settings(const RunOptions& options, CheckpointInfo run, RunObserver& observer);
Plan plan_resumed_run(const RunOptions& options, CheckpointInfo info, Inputs& inputs, Device device,
                      RunObserver& observer);
/// Names the flags that lower the need for memory, with their present values.
std::string memory_advice(const Settings& settings);

// The run itself, in run.cpp.

struct Observers {
  RunObserver& progress;
  /// Called in the first process after each evaluation, with the model in eval mode. This is how a run gets its report.
  void (*evaluated)(const std::filesystem::path& folder, const LanguageModel& model, const CheckpointInfo& run,
                    const std::vector<Metric>& metrics);
};

/// `gpt::train`, on inputs that other runs may share.
RunResult train_on(Inputs& inputs, const RunOptions& options, const Observers& observers);

}  // namespace flashgrad::gpt::detail
