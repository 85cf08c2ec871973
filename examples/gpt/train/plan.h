// Everything before a run's first step: reading the text, choosing the settings and making the model.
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

/// Loads a run's inputs. A sweep's runs share one, so that each input is read once and all runs see the same data.
class Inputs {
 public:
  explicit Inputs(bool shared = false) : shared_(shared) {}

  bool is_shared() const { return shared_; }

  /// Reads the texts that the settings name. It skips the run's or sweep's own folder, and validation files found among
  /// the training files, and tells the observer. `digest` is the one that a resumed run expects.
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

/// Throws on every rank, naming the first rank whose `value` differs from rank 0's.
void check_ranks_agree(const std::string& what, const std::string& value);
/// Checks every setting except the device and the thread count.
void check_ranks_agree(const Settings& settings);

/// By path. Empty past 10,000 files.
std::map<std::string, std::string> file_fingerprints(const Texts& texts);
/// Throws, saying what differs, unless the texts are still those that the run in `folder` began with.
std::shared_ptr<const Texts> read_same_texts(const std::filesystem::path& folder, const CheckpointInfo& info,
                                             Inputs& inputs, RunObserver& observer);
/// `differences` is as in "; new: a.txt", or empty.
Error changed_text(const Texts& texts, const std::string& differences, const std::filesystem::path& folder);
std::vector<std::string> absolute_paths(const std::vector<std::string>& paths);

// Planning a run, in plan.cpp.

struct Plan {
  CheckpointInfo info;
  std::unique_ptr<LanguageModel> model;
  Corpus corpus;
};

/// Applies the settings that hold for the whole process, and readies the device.
Device prepare_hardware(const Settings& settings);
/// From scratch, or from `options.init_from`. `settings` has the options' overrides on it, and nothing else.
Plan plan_new_run(const RunOptions& options, Settings settings, Inputs& inputs, Device device, RunObserver& observer);
/// The stored run, with the changes in `options` applied to its settings. If the run is finished, `steps` equals the
/// steps taken.
CheckpointInfo with_resumed_settings(const RunOptions& options, CheckpointInfo run, RunObserver& observer);
Plan plan_resumed_run(const RunOptions& options, CheckpointInfo info, Inputs& inputs, Device device,
                      RunObserver& observer);
/// Names the flags that lower the need for memory, with their present values.
std::string memory_advice(const Settings& settings);

// The run itself, in run.cpp.

struct Observers {
  RunObserver& progress;
  /// Called on rank 0 after each evaluation, with the model in eval mode. This is how a run gets its report.
  void (*evaluated)(const std::filesystem::path& folder, const LanguageModel& model, const CheckpointInfo& run,
                    const std::vector<Metric>& metrics);
};

/// `gpt::train`, on inputs that other runs may share.
RunResult train_on(Inputs& inputs, const RunOptions& options, const Observers& observers);

}  // namespace flashgrad::gpt::detail
