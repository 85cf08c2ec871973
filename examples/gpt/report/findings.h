// What a run's metrics say of the model, in the same words on the terminal and the page.
#pragma once

#include "../checkpoint.h"
#include "../store/metrics.h"

namespace flashgrad::gpt::detail {

struct Overfitting {
  int64_t since;  ///< the step of the best evaluation
  std::string message;
};

/// The validation loss has turned or, with only one to go by, lies far above the training loss after several passes.
std::optional<Overfitting> find_overfitting(const std::vector<Metric>& metrics, const CheckpointInfo& run);

/// As in "at step 50, 3 of 200 sampled items (2%) were copies", for the best and the latest evaluation. It may be
/// empty.
std::string describe_copying(const std::vector<Metric>& metrics, const Tokenizer& tokenizer);
/// As in "2%".
std::string copied_share(const Metric& metric);

}  // namespace flashgrad::gpt::detail
