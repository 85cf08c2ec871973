#pragma once

#include "../store/metrics.h"

namespace flashgrad::gpt::detail {

/// A run's results so far, as the report and the comparison print them. A dash stands for what is not known yet.
struct Results {
  explicit Results(const std::vector<Metric>& metrics);

  std::string steps = "0";
  std::string time = "-";
  std::string tokens_per_s = "-";  ///< the median, which the first steps and pauses do not sway
  std::string train_loss = "-";    ///< the mean of the latest steps, since one batch's is noisy
  std::string val_loss = "-";      ///< the latest
  std::string best_val_loss = "-";
  std::string best_step = "-";

  // Two of them as numbers.
  std::optional<double> lowest_val_loss;
  std::optional<double> median_speed;
};

}  // namespace flashgrad::gpt::detail
