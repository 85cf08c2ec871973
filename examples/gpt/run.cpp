// Connects the report to a run, so that train/ need not depend on report/.
#include "run.h"

#include "report/report.h"
#include "train/plan.h"

namespace flashgrad::gpt {

RunResult train(const RunOptions& options, RunObserver& observer) {
  detail::Inputs inputs;
  return detail::train_on(inputs, options, {observer, write_report});
}

}  // namespace flashgrad::gpt
