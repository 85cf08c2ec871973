// Whether a model sees the future: the tokens after a cut are changed, and what it predicts before the cut must stay.
#include <flashgrad/flashgrad.h>
#include <fmt/format.h>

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

using LossFunction = std::function<Tensor(const Tensor& ids, const Tensor& targets)>;

/// The first row's first tokens.
Tensor before_cut(const Tensor& ids, int64_t cut) {
  return reshape(arange(ids.numel(), {.device = ids.device()}), ids.shape()) < cut;
}

Predictor from_outputs(const char* name, const std::function<Tensor(const Tensor&)>& outputs) {
  return {name, [outputs](const Tensor& ids, int64_t cut) {
            const Tensor values = ordinary_values(narrow(select(outputs(ids), 0, 0), 0, 0, cut));
            return Prediction{values, largest_magnitude(values)};
          }};
}

/// Each row differs from the next at every position.
Tensor trial_ids(int64_t vocabulary, int64_t time, Device device, uint64_t seed = 0) {
  const Tensor first = randint(0, vocabulary, {1, time}, {.device = device}, Generator(seed));
  return (first + unsqueeze(arange(trial_rows, {.device = device}), 1)) % vocabulary;
}

/// The losses of two choices of targets differ by the logits that the loss stands on. A penalty that a model adds, such
/// as one that balances its experts, may well depend on later tokens, and cancels.
Predictor from_loss(const char* name, const LossFunction& loss, int64_t vocabulary, const TrialWeights& weights) {
  return {name, [loss, vocabulary, &weights](const Tensor& ids, int64_t cut) {
            const Tensor targets = trial_ids(vocabulary, ids.size(1), ids.device(), 1);
            const Tensor first = ordinary_values(loss(ids, targets));
            weights.rewind(default_generator().state().seed);
            const Tensor others = where(before_cut(ids, cut), (targets + 1) % vocabulary, targets);
            return Prediction{ordinary_values(loss(ids, others)) - first, largest_magnitude(first)};
          }};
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

class LookAheadTrial {
 public:
  LookAheadTrial(nn::Module& module, std::string culprit, int64_t vocabulary, Device device)
      : module_(module), weights_(module), culprit_(std::move(culprit)), vocabulary_(vocabulary), device_(device) {}

  const TrialWeights& weights() const { return weights_; }

  /// In the module's present mode.
  void run(const std::vector<Predictor>& predictors, int64_t time) const {
    const Tensor rows = trial_ids(vocabulary_, time, device_);
    const double tolerance = tolerance_of(predictors, rows);
    // After the first token, within a block of any even size, at the edge of all such blocks, and before the last.
    const auto edge = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(time - 1)));
    for (const int64_t cut : std::set<int64_t>{1, time / 3 | 1, edge, time - 1}) {
      for (const Predictor& predictor : predictors) {
        if (!sees_past_cut(predictor, rows, cut, tolerance)) continue;
        throw Error(fmt::format(
            "{} sees the future{}: a change of the tokens from position {} on changes its {} before that. Look for a "
            "missing causal mask, for a mean, a norm or a convolution over time, or for experts that choose their "
            "tokens",
            culprit_, module_.training() ? " in training mode" : "", cut, predictor.name));
      }
    }
  }

  Prediction ask(const Predictor& predictor, const Tensor& ids, int64_t cut, uint64_t seed = 1) const {
    std::optional<NoGrad> no_grad;
    if (!module_.training()) no_grad.emplace();
    weights_.rewind(seed);
    return predictor.predict(ids, cut);
  }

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

  static double change(const Prediction& from, const Prediction& to) {
    const double size = std::max(from.size, to.size);
    return size > 0 ? largest_magnitude(to.values - from.values) / size : 0;
  }

 private:
  Tensor in_order(const Tensor& rows, const std::vector<int64_t>& order) const {
    return index_select(rows, 0, tensor(order, {-1}, {.device = device_}));
  }

  /// Two batches that agree in the first row up to the cut. In eval mode all else differs, since the next row is the
  /// text's future too. In training, rows with one past swap their futures, which keeps BatchNorm's statistics.
  std::pair<Tensor, Tensor> with_two_futures(const Tensor& rows, int64_t cut) const {
    if (!module_.training()) return {rows, where(before_cut(rows, cut), rows, (rows + 1) % vocabulary_)};
    const Tensor ids = where(arange(rows.size(1), {.device = device_}) < cut, narrow(rows, 0, 0, 1), rows);
    return {ids, in_order(ids, {1, 0, 2})};
  }

  /// Where dropout reaches a batch's statistics or its routing to experts, any change of the batch may move the watched
  /// row. So a leak must show under several seeds, while the other rows can change places to no effect.
  bool sees_past_cut(const Predictor& predictor, const Tensor& rows, int64_t cut, double tolerance) const {
    const std::pair<Tensor, Tensor> futures = with_two_futures(rows, cut);
    const Tensor harmless = module_.training() ? in_order(futures.first, {0, 2, 1}) : futures.first;
    return std::ranges::all_of(std::array<uint64_t, 4>{1, 2, 3, 4}, [&](uint64_t seed) {
      const Prediction first = ask(predictor, futures.first, cut, seed);
      return change(first, ask(predictor, futures.second, cut, seed)) > tolerance &&
             change(first, ask(predictor, harmless, cut, seed)) <= tolerance;
    });
  }

  const nn::Module& module_;
  TrialWeights weights_;
  std::string culprit_;
  int64_t vocabulary_;
  Device device_;
};

class ModelTrial {
 public:
  ModelTrial(const ModelConfig& config, Device device)
      : model_(make_model(config, device)),
        culprit_(name_own_code(config)),
        trial_(*model_, culprit_, config.vocabulary, device),
        ids_(trial_ids(config.vocabulary, std::min(config.context, short_length), device)) {}

  /// Returns whether the model keeps running statistics, or any other buffer.
  bool run() const {
    const Predictor logits = from_outputs("logits", [&](const Tensor& ids) { return model_->logits(ids); });
    for (const bool training : {false, true}) {
      model_->train(training);
      if (model_->config().is_gpt()) {  // Its losses are ours, and follow from its logits.
        for (const int64_t time : std::set{ids_.size(1), long_length(model_->config(), *model_)})
          trial_.run({logits}, time);
        continue;
      }
      // A loss may take another path for each reduction.
      std::vector<Predictor> predictors = losses(training ? Reduction::mean : Reduction::sum);
      predictors.insert(predictors.begin(), logits);
      trial_.run(predictors, ids_.size(1));
      trial_.run(losses(Reduction::none), long_length(model_->config(), *model_));
    }
    model_->eval();
    if (!model_->config().is_gpt()) {
      check_loss_follows_logits();
      if (model_->packs_items()) check_items_stay_apart();
    }
    return !model_->named_buffers().empty();
  }

 private:
  Predictor predictor(const char* name, const LossFunction& loss) const {
    return from_loss(name, loss, model_->config().vocabulary, trial_.weights());
  }
  Prediction ask(const Predictor& predictor) const { return trial_.ask(predictor, ids_, ids_.numel()); }

  /// `loss`, and then `packed_loss` if it is the model's own.
  std::vector<Predictor> losses(Reduction reduction) const {
    const auto plain = [this, reduction](const Tensor& ids, const Tensor& targets) {
      return model_->loss(ids, targets, reduction);
    };
    const auto packed = [this, reduction](const Tensor& ids, const Tensor& targets) {
      return model_->packed_loss(ids, targets, trial_positions(ids), reduction);
    };
    if (!model_->packs_items()) return {predictor("loss", plain)};
    return {predictor("loss", plain), predictor("packed_loss", packed)};
  }

  /// A token's target is its future too, but no cut lies between them. A loss that reads the target, or that scores the
  /// ids instead, prefers other targets than the logits do. One that is smoothed or has more terms prefers the same.
  void check_loss_follows_logits() const {
    const Predictor by_logits = predictor("logits", [&](const Tensor& ids, const Tensor& targets) {
      return model_->LanguageModel::loss(ids, targets, Reduction::none);
    });
    const Prediction expected = ask(by_logits);
    const double noise = trial_.tolerance_of({by_logits}, ids_) * expected.size;
    const Tensor found = ask(losses(Reduction::none).front()).values;
    if (largest_magnitude(expected.values) <= noise) return;
    const auto dot = [](const Tensor& a, const Tensor& b) { return sum(a * b).item(); };
    const double lengths = std::sqrt(dot(found, found) * dot(expected.values, expected.values));
    if (dot(found, expected.values) > 0.9 * lengths) return;
    throw Error(culprit_ +
                " sees the future, or scores the wrong tokens: in eval mode its loss is not the cross-entropy of "
                "its logits and the targets");
  }

  void check_items_stay_apart() const {
    const Predictor alone = predictor("loss", [&](const Tensor& ids, const Tensor& targets) {
      return model_->LanguageModel::packed_loss(ids, targets, trial_positions(ids), Reduction::none);
    });
    const Predictor packed = losses(Reduction::none).back();
    const double tolerance = trial_.tolerance_of({alone, packed}, ids_);
    if (!(LookAheadTrial::change(ask(alone), ask(packed)) > tolerance)) return;
    throw Error(culprit_ + " claims packs_items, but its packed_loss gives an item another loss than it has alone");
  }

  std::unique_ptr<LanguageModel> model_;
  std::string culprit_;
  LookAheadTrial trial_;
  Tensor ids_;
};

}  // namespace

void check_no_look_ahead(const ModelConfig& config, Device device) {
  if (config.context < 2) return;
  const auto try_with = [&](const ModelConfig& tried) {
    const DrawsAside aside;
    return ModelTrial(config_for_trials(tried), device).run();
  };
  const bool has_buffers = try_with(config);
  // Dropout that reaches a batch's statistics is noise, in which a leak could hide.
  if (has_buffers && config.dropout + config.attention_dropout > 0) try_with(without_dropout(config));
}

}  // namespace flashgrad::gpt::detail
