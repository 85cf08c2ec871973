// Whether a model sees the future: the tokens after a cut are changed, and what it predicts before the cut must stay.
#include <flashgrad/flashgrad.h>

#include <bit>
#include <cmath>

#include "trials.h"

namespace flashgrad::gpt::detail {
namespace {

/// One row is watched, and the other two can change places without it.
constexpr int64_t trial_rows = 3;
/// Past the end of a block of 16, yet so short that each token weighs much in a mean.
constexpr int64_t short_length = 20;

struct Prediction {
  Tensor values;
  double size;  ///< of the numbers that they were rounded among
};

/// A way to ask what a model predicts for the first `cut` tokens of the first row.
struct Predictor {
  const char* name;
  std::function<Prediction(const Tensor& ids, int64_t cut)> predict;
};

/// The first row's first tokens.
Tensor before_cut(const Tensor& ids, int64_t cut) {
  return reshape(arange(ids.numel(), {.device = ids.device()}), ids.shape()) < cut;
}

/// Each row differs from the next at every position.
Tensor trial_ids(int64_t vocabulary, int64_t time, Device device, uint64_t seed = 0) {
  const Tensor first = randint(0, vocabulary, {1, time}, {.device = device}, Generator(seed));
  return (first + unsqueeze(arange(trial_rows, {.device = device}), 1)) % vocabulary;
}

/// Two items in each row.
Tensor trial_positions(const Tensor& ids) {
  const int64_t time = ids.size(1);
  return contiguous(expand(arange(time, {.device = ids.device()}) % (time - time / 3), ids.shape()));
}

/// As much of the context as takes about 2^30 multiply-adds a row.
int64_t long_length(const ModelConfig& config, const nn::Module& module) {
  int64_t time = std::min<int64_t>(config.context, 1024);
  const auto work = [&] { return time * (module.parameter_count() + config.layers * config.width * time); };
  while (time >= 2 * short_length && work() > 1 << 30) time /= 2;
  return time;
}

double change(const Prediction& from, const Prediction& to) {
  const double size = std::max(from.size, to.size);
  return size > 0 ? largest_magnitude(to.values - from.values) / size : 0;
}

class LookAheadTrial {
 public:
  LookAheadTrial(const ModelConfig& config, Device device)
      : model_(make_model(config, device)), weights_(*model_), config_(model_->config()), device_(device) {}

  /// Returns whether the model keeps running statistics, or any other buffer.
  bool run() const {
    const Predictor logits = {"logits", [&](const Tensor& ids, int64_t cut) {
                                const Tensor values =
                                    ordinary_values(narrow(select(model_->logits(ids), 0, 0), 0, 0, cut));
                                return Prediction{values, largest_magnitude(values)};
                              }};
    for (const bool training : {false, true}) {
      model_->train(training);
      // A GPT's losses are ours, and follow from its logits. Another model's may take another path for each reduction.
      std::vector<Predictor> predictors = {logits};
      if (!config_.is_gpt())
        std::ranges::copy(losses(training ? Reduction::mean : Reduction::sum), std::back_inserter(predictors));
      try_cuts(predictors, short_ids_.size(1));
      try_cuts(config_.is_gpt() ? predictors : losses(Reduction::none), long_length(config_, *model_));
    }
    model_->eval();
    if (!config_.is_gpt()) check_loss_follows_logits();
    if (!config_.is_gpt() && model_->packs_items()) check_items_stay_apart();
    return !model_->named_buffers().empty();
  }

 private:
  /// The losses of two choices of targets differ by the logits that the loss stands on. A penalty that a model adds,
  /// such as one that balances its experts, may well depend on later tokens, and cancels.
  Predictor from_loss(const char* name, const std::function<Tensor(const Batch&)>& loss) const {
    return {name, [this, loss](const Tensor& ids, int64_t cut) {
              const Tensor targets = trial_ids(config_.vocabulary, ids.size(1), device_, 1);
              const Tensor first = ordinary_values(loss({ids, targets, trial_positions(ids)}));
              weights_.rewind(default_generator().state().seed);
              const Tensor others = where(before_cut(ids, cut), (targets + 1) % config_.vocabulary, targets);
              return Prediction{ordinary_values(loss({ids, others, trial_positions(ids)})) - first,
                                largest_magnitude(first)};
            }};
  }

  /// `loss`, and then `packed_loss` if it is the model's own.
  std::vector<Predictor> losses(Reduction reduction) const {
    const auto plain = [this, reduction](const Batch& batch) {
      return model_->loss(batch.ids, batch.targets, reduction);
    };
    const auto packed = [this, reduction](const Batch& batch) { return model_->batch_loss(batch, reduction); };
    if (!model_->packs_items()) return {from_loss("loss", plain)};
    return {from_loss("loss", plain), from_loss("packed_loss", packed)};
  }

  Prediction ask(const Predictor& predictor, const Tensor& ids, int64_t cut, uint64_t seed = 1) const {
    const GradMode grad_mode(model_->training());
    weights_.rewind(seed);
    return predictor.predict(ids, cut);
  }
  Prediction ask_all(const Predictor& predictor) const { return ask(predictor, short_ids_, short_ids_.numel()); }

  /// A change that is well beyond the model's rounding, in whatever dtype, and any noise that a seed does not repeat.
  double tolerance_of(const std::vector<Predictor>& predictors, const Tensor& rows) const {
    double noise = 0;
    for (const Predictor& predictor : predictors) {
      const Prediction first = ask(predictor, rows, rows.size(1));
      weights_.nudge();
      noise = std::max(noise, change(first, ask(predictor, rows, rows.size(1))));
    }
    return 1e-5 + 8 * noise;
  }

  /// In the model's present mode.
  void try_cuts(const std::vector<Predictor>& predictors, int64_t time) const {
    const Tensor rows = trial_ids(config_.vocabulary, time, device_);
    const double tolerance = tolerance_of(predictors, rows);
    // After the first token, within a block of any even size, at the edge of all such blocks, and before the last.
    const auto edge = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(time - 1)));
    for (const int64_t cut : std::set<int64_t>{1, time / 3 | 1, edge, time - 1}) {
      for (const Predictor& predictor : predictors) {
        if (!sees_past_cut(predictor, rows, cut, tolerance)) continue;
        fail(
            "{} sees the future{}: a change of the tokens from position {} on changes its {} before that. Look for a "
            "missing causal mask, for a mean, a norm or a convolution over time, or for experts that choose their "
            "tokens",
            name_own_code(config_), model_->training() ? " in training mode" : "", cut, predictor.name);
      }
    }
  }

  /// Where dropout reaches a batch's statistics or its routing to experts, any change of the batch may move the watched
  /// row. So a leak must show under several seeds, while the other rows can change places to no effect.
  bool sees_past_cut(const Predictor& predictor, const Tensor& rows, int64_t cut, double tolerance) const {
    // Two batches agree in the first row up to the cut. In eval mode all else differs, since the next row is the text's
    // future too. In training, rows with one past swap their futures, which keeps BatchNorm's statistics.
    const bool training = model_->training();
    const Tensor ids =
        training ? where(arange(rows.size(1), {.device = device_}) < cut, narrow(rows, 0, 0, 1), rows) : rows;
    const auto in_order = [&](const std::vector<int64_t>& order) {
      return index_select(ids, 0, tensor(order, {-1}, {.device = device_}));
    };
    const Tensor changed =
        training ? in_order({1, 0, 2}) : where(before_cut(ids, cut), ids, (ids + 1) % config_.vocabulary);
    const Tensor harmless = training ? in_order({0, 2, 1}) : ids;
    return std::ranges::all_of(std::array<uint64_t, 4>{1, 2, 3, 4}, [&](uint64_t seed) {
      const Prediction first = ask(predictor, ids, cut, seed);
      return change(first, ask(predictor, changed, cut, seed)) > tolerance &&
             change(first, ask(predictor, harmless, cut, seed)) <= tolerance;
    });
  }

  /// A token's target is its future too, but no cut lies between them. A loss that reads the target, or that scores the
  /// ids instead, prefers other targets than the logits do. One that is smoothed or has more terms prefers the same.
  void check_loss_follows_logits() const {
    const Predictor by_logits = from_loss("logits", [&](const Batch& batch) {
      return model_->LanguageModel::loss(batch.ids, batch.targets, Reduction::none);
    });
    const Prediction expected = ask_all(by_logits);
    const double noise = tolerance_of({by_logits}, short_ids_) * expected.size;
    const Tensor found = ask_all(losses(Reduction::none).front()).values;
    if (largest_magnitude(expected.values) <= noise) return;
    const auto dot = [](const Tensor& a, const Tensor& b) { return sum(a * b).item(); };
    if (dot(found, expected.values) > 0.9 * std::sqrt(dot(found, found) * dot(expected.values, expected.values)))
      return;
    fail(
        "{} sees the future, or scores the wrong tokens: in eval mode its loss is not the cross-entropy of its logits "
        "and the targets",
        name_own_code(config_));
  }

  void check_items_stay_apart() const {
    const Predictor alone = from_loss("loss", [&](const Batch& batch) {
      return model_->LanguageModel::packed_loss(batch.ids, batch.targets, batch.positions, Reduction::none);
    });
    const Predictor packed = losses(Reduction::none).back();
    const double tolerance = tolerance_of({alone, packed}, short_ids_);
    if (!(change(ask_all(alone), ask_all(packed)) > tolerance)) return;
    fail("{} claims packs_items, but its packed_loss gives an item another loss than it has alone",
         name_own_code(config_));
  }

  std::unique_ptr<LanguageModel> model_;
  TrialWeights weights_;
  const ModelConfig& config_;
  Device device_;
  Tensor short_ids_ = trial_ids(config_.vocabulary, std::min(config_.context, short_length), device_);
};

}  // namespace

void check_no_look_ahead(const ModelConfig& config, Device device) {
  if (config.context < 2) return;
  const auto try_with = [&](const ModelConfig& tried) {
    const auto aside = draw_aside();
    return LookAheadTrial(config_for_trials(tried), device).run();
  };
  const bool has_buffers = try_with(config);
  // Dropout that reaches a batch's statistics is noise, in which a leak could hide.
  if (has_buffers && config.dropout + config.attention_dropout > 0) try_with(without_dropout(config));
}

}  // namespace flashgrad::gpt::detail
