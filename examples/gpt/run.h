// A whole training run: from text files to a folder of checkpoints, metrics and a report.
#pragma once

#include "checkpoint.h"
#include "store/metrics.h"

namespace flashgrad::gpt {

struct RunOptions {
  std::filesystem::path folder;
  std::vector<std::string> data;
  /// Left empty, a tenth of `data` is the validation text.
  std::vector<std::string> val_data;
  Overrides overrides;
  /// Continues the run in `folder`. Nothing else need be given then.
  bool resume = false;
  bool overwrite = false;
  /// Anything that `load_any_model` takes, to fine-tune it.
  std::filesystem::path init_from;
  /// If positive, saves and stops after this step, leaving the schedule as it is.
  int64_t stop_after = 0;
  /// Times each op in a few of the first steps.
  bool profile = false;
  /// If no evaluation has come after this many seconds, the observer gets a short sample with the next step's metric.
  /// It is not stored, and does not change the training.
  std::optional<double> preview_after_s{};
};

/// What is about to be trained, and how.
struct RunOutline {
  Settings settings;
  Device device = cpu;
  DType dtype = float32;
  AttentionKernel attention_kernel = AttentionKernel::automatic;
  int processes = 1;
  int64_t parameters = 0;
  std::string unit;  ///< as in "character"
  int64_t train_tokens = 0;
  int64_t val_tokens = 0;
  int64_t val_windows = 0;  ///< how many sequences each evaluation takes
  int64_t steps_taken = 0;  ///< before a resumption
  int64_t all_val_windows = 0;
  // Both are 0 for one text.
  int64_t train_items = 0;
  int64_t val_items = 0;
};

/// How a program follows and stops a run.
class RunObserver {
 public:
  virtual ~RunObserver() = default;

  /// Something that the user should know, in one line.
  virtual void notice(const std::string& /*message*/) {}
  virtual void started(const RunOutline& /*outline*/) {}
  /// `steps` is where the run will end. It moves if the run is fitted to a time.
  virtual void stepped(const Metric& /*metric*/, int64_t /*steps*/) {}
  virtual void profiled(const std::string& /*table*/) {}
  /// Asked between steps, and during samples. The run then saves and returns. Under `overwrite`, one that has not
  /// saved yet returns without saving, so the earlier run stays.
  virtual bool stop_requested() { return false; }
};

struct RunResult {
  enum Outcome : unsigned char { finished, stopped, was_finished };

  Outcome outcome = finished;
  Progress last;
  std::optional<Progress> best;
  std::filesystem::path folder{};  ///< where the run is, which may have been renamed meanwhile
  bool kept_earlier_run = false;   ///< it was stopped before its first save, and so has replaced nothing
};

/// The loss has grown far beyond that of guessing, or it or the weights have stopped being finite.
class Diverged : public Error {
 public:
  using Error::Error;
};

/// Every rank calls it, after `distributed::init`, and rank 0 writes the files. If the run
/// diverges, all of them throw Diverged, and the checkpoints stay as they were. It uses the default generator, and
/// sets the number of threads and the deterministic mode if the settings ask.
RunResult train(const RunOptions& options, RunObserver& observer);

}  // namespace flashgrad::gpt
