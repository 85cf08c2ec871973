// A run knows nothing of its report, which only observes it. Here the two meet.
#include "run.h"

#include "report/report.h"
#include "train/plan.h"

namespace flashgrad::gpt {

RunResult train(const RunOptions& options, RunObserver& observer) {
  detail::Inputs inputs;
  return detail::train_on(inputs, options, {observer, write_report});
}

}  // namespace flashgrad::gpt
