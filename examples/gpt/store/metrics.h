// metrics.jsonl: one JSON object for each training step.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "../data/answered.h"

namespace flashgrad::gpt {

struct Metric {
  int64_t step = 0;       ///< from 1
  double train_loss = 0;  ///< of this step's batch, before its update
  double lr = 0;
  double step_ms = 0;  ///< on a GPU, the mean of the few steps between two synchronisations
  double tokens_per_s = 0;
  double elapsed_s = 0;  ///< since the device was ready, summed over resumptions
  /// Where the model was evaluated: its loss, and a short text that it wrote.
  std::optional<double> val_loss;
  std::string sample;
  int64_t val_windows = 0;  ///< how many sequences `val_loss` was measured on; 0 if unknown
  /// What the model has memorised: how many of some sampled items are in the training text, or else the most tokens
  /// in a row that `sample` shares with that.
  int64_t sampled_items = 0;
  int64_t copied_items = 0;
  std::optional<int64_t> longest_copy{};
  /// `val_loss` in a unit that does not depend on the tokenizer.
  std::optional<double> val_bits_per_byte{};
  /// A guess at the time to the run's end, for its observer. It is not stored.
  std::optional<double> seconds_left{};
  /// What parts of the model added to this step's loss, by name. `train_loss` leaves them out.
  std::map<std::string, double> aux_losses{};
  /// For pairs: how many validation inputs the model answered, and how many of them exactly right.
  int64_t answered_items = 0;
  int64_t right_answers = 0;
  /// A few of those, the wrong ones first. They quote the validation text, so they are not stored.
  std::vector<Answered> answers{};
};

/// One line, with its line end.
std::string to_json_line(const Metric& metric);

/// A run folder's metrics. Blank lines and a last one that a crash cut short are left out; other damage is an error.
std::vector<Metric> read_metrics(const std::filesystem::path& folder);

namespace detail {
/// Like `read_metrics`, but it skips a damaged line, and adds its number to `damaged`.
std::vector<Metric> salvage_metrics(const std::filesystem::path& folder, std::vector<int64_t>& damaged);
/// The mean training loss of the steps that lead up to an entry. One batch's loss is too noisy to compare.
double recent_train_loss(const std::vector<Metric>& metrics, size_t last);
/// How many sequences the latest evaluation was measured on; 0 if that is not known.
int64_t latest_val_sequences(const std::vector<Metric>& metrics);
/// Without the validation losses that were measured on other sequences than the latest.
std::vector<Metric> comparable(std::vector<Metric> metrics);
}  // namespace detail

}  // namespace flashgrad::gpt
