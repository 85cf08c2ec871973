// All that a run writes: its metrics, its checkpoints, and what it tells its observers.
#pragma once

#include <cmath>

#include "../store/run_folder.h"
#include "../trainer.h"
#include "evaluator.h"
#include "pace.h"
#include "plan.h"

namespace flashgrad::gpt::detail {

/// Every rank has one, and only rank 0 has a folder.
class Recorder {
 public:
  Recorder(Plan& run, Trainer& trainer, const Evaluator& evaluator, Pace& pace, RunFolder* folder,
           const Observers& observers);

  /// One of these comes before the first step.
  void begin();
  void resume(const std::filesystem::path& last_checkpoint);

  /// As `RunOptions::preview_after_s`.
  void preview_after(std::optional<double> seconds) { preview_after_s_ = seconds; }
  /// After an evaluation, it first adds a sample to the metric.
  void log(Metric& metric);
  /// Throws Diverged, rather than save what is not finite.
  void save(Which which);

  const std::optional<Progress>& best() const { return best_; }
  double saved_best_loss() const { return best_ ? best_->val_loss.value_or(HUGE_VAL) : HUGE_VAL; }
  /// Whether the folder still holds the run that this one is to replace.
  bool is_replacing() const { return is_replacing_; }
  /// As in "runs/book/last.safetensors still holds step 200; resume it with".
  std::string describe_what_is_kept(const std::filesystem::path& folder) const;
  /// Removes the files of a run that has saved nothing but its start.
  void remove_if_unstarted();

 private:
  void announce() const;
  void draw_sample(const std::function<void(const std::function<bool()>&)>& draw);
  Metric with_preview(Metric metric);
  StateDict checked_state();
  void start_in_folder(const StateDict& state, Which which);
  void tell_of_evaluation();
  void tell_of_overfitting();
  void rewind_metrics();
  void rewind_best();

  Plan& run_;
  Trainer& trainer_;
  const Evaluator& evaluator_;
  Pace& pace_;
  RunFolder* folder_;
  Observers observers_;
  double bytes_per_token_;

  std::vector<Metric> metrics_;
  std::optional<Progress> best_;
  Which newest_ = Which::last;  ///< the checkpoint that a resumed run would go on from
  int64_t newest_step_;
  std::optional<double> preview_after_s_;  ///< empty once there has been a sample
  int64_t overfitting_since_ = 0;          ///< as last told
  bool has_new_folder_ = false;
  bool is_replacing_ = false;
};

/// In loop.cpp.
void train_loop(Plan& run, Trainer& trainer, const Evaluator& evaluator, Pace& pace, Recorder& recorder);

}  // namespace flashgrad::gpt::detail
