// What a resumed run keeps of the files that it finds.
#pragma once

#include "../run.h"
#include "../store/run_folder.h"
#include "evaluator.h"

namespace flashgrad::gpt::detail {

struct History {
  std::vector<Metric> metrics;
  std::optional<Progress> best;
};

/// How a resumed run evaluates.
struct Measure {
  Device device;
  const Validation& validation;
  std::function<double(const LanguageModel&)> val_loss;
};

/// Drops the metrics that came after the last checkpoint, and measures the best one again if the windows have
/// changed. It tells the observer what is missing.
History rewind_history(RunFolder& folder, const CheckpointInfo& resumed, const Measure& measure, RunObserver& observer);

}  // namespace flashgrad::gpt::detail
