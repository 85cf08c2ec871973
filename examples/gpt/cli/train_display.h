// What `train` shows while it runs: a header, its progress, and a sample at each evaluation.
#pragma once

#include "display.h"

namespace flashgrad::gpt::cli {

class TrainDisplay : public Display {
 public:
  explicit TrainDisplay(std::filesystem::path folder) : folder_(std::move(folder)) {}

  void started(const RunOutline& outline) override;
  void stepped(const Metric& metric, int64_t steps) override;

  /// The latest that the model gave.
  const std::vector<Answered>& answers() const { return answers_; }

 private:
  /// The most important first.
  std::vector<std::string> status(const Metric& metric, int64_t steps) const;

  std::filesystem::path folder_;
  bool has_long_tokens_ = false;
  std::optional<double> shown_at_s_;
  std::vector<Answered> answers_;
  // Sums over the steps since the status was last shown, for its means.
  double losses_ = 0;
  double token_rates_ = 0;
  int64_t count_ = 0;
};

}  // namespace flashgrad::gpt::cli
