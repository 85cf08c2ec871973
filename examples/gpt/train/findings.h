// What a run finds out about itself: whether it diverges or overfits, and how much it has memorised.
#pragma once

#include "../checkpoint.h"
#include "../data/corpus.h"
#include "../store/metrics.h"

namespace flashgrad::gpt::detail {

// These throw Diverged. The first also notes the run's first loss, which they measure against.
void check_train_loss(const Metric& metric, CheckpointInfo& run);
void check_val_loss(const Metric& metric, const CheckpointInfo& run);
void check_loss_scale(double scale, const CheckpointInfo& run);
void check_finite(const StateDict& tensors, const CheckpointInfo& run);

/// Fills in the metric's sample and what it copies. Items are those that `sample --seed 0` writes. A model of
/// pairs or chats answers validation inputs instead. It ends early once `interrupted` returns true.
void sample_into(Metric& metric, const LanguageModel& model, const CheckpointInfo& run, const Corpus& corpus,
                 const std::function<bool()>& interrupted);

/// The same with only a line or two of text, items or answers, and no figures.
void preview_into(Metric& metric, const LanguageModel& model, const CheckpointInfo& run, const Corpus& corpus,
                  const std::function<bool()>& interrupted);

/// The most ids in a row that `sample` shares with one part of the text.
int64_t longest_shared(std::span<const int64_t> sample, const Tokens& text);

struct Overfitting {
  int64_t since;  ///< the step of the best evaluation
  std::string message;
};

/// The validation loss has begun to rise or, with only one to go by, lies far above the training loss after several
/// epochs.
std::optional<Overfitting> find_overfitting(const std::vector<Metric>& metrics, const CheckpointInfo& run);

/// As in "at step 50, 3 of 200 sampled items (2%) were copies", for the best and the latest evaluation. It may be
/// empty.
std::string describe_copying(const std::vector<Metric>& metrics, const Tokenizer& tokenizer);
/// As in "2%".
std::string copied_share(const Metric& metric);

/// The same for the share of right answers.
std::string describe_answers(const std::vector<Metric>& metrics);
/// As in "97.3%".
std::string right_share(int64_t right, int64_t answered);

}  // namespace flashgrad::gpt::detail
