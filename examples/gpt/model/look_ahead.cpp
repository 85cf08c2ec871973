// The causality check: change the tokens after a cut, and the predictions before the cut must not change.
// - In eval mode, `logits` may depend on no later token and no other row.
// - In training mode, it may also use dropout, and statistics of the whole batch, as BatchNorm does.
// - A whole model's `loss` and `packed_loss` may add a penalty that depends on any token.
//
// Sequences have at most 1,024 tokens, and fewer in a large model, so a leak that starts later is not found.
#include <flashgrad/flashgrad.h>

#include <bit>
#include <cmath>

#include "code_checks.h"

namespace flashgrad::gpt::detail {
namespace {

/// The first row is observed. The other two are swapped as a control.
constexpr int64_t probe_rows = 3;
/// Longer than a tile of 16, but short enough that one token visibly changes a mean.
constexpr int64_t short_length = 20;

struct Prediction {
  Tensor values;
  double size;  ///< the magnitude against which rounding errors are judged
};

/// A way to ask what a model predicts for the first `cut` tokens of the first row.
struct Predictor {
  const char* name;
  std::function<Prediction(const Tensor& ids, int64_t cut)> predict;
};

/// A mask of the first row's first `cut` tokens.
Tensor before_cut(const Tensor& ids, int64_t cut) {
  return reshape(arange(ids.numel(), {.device = ids.device()}), ids.shape()) < cut;
}

/// Each row differs from the next at every position.
Tensor probe_ids(int64_t vocabulary, int64_t time, Device device, uint64_t seed = 0) {
  const Tensor first = randint(0, vocabulary, {1, time}, {.device = device}, Generator(seed));
  return (first + unsqueeze(arange(probe_rows, {.device = device}), 1)) % vocabulary;
}

/// Positions that pack two items into each row.
Tensor probe_positions(const Tensor& ids) {
  const int64_t time = ids.size(1);
  return contiguous(expand(arange(time, {.device = ids.device()}) % (time - time / 3), ids.shape()));
}

/// The longest sequence, up to 1,024 tokens, that takes about 2^30 multiply-adds.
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

class LookAheadCheck {
 public:
  LookAheadCheck(const ModelConfig& config, Device device)
      : model_(make_model(config, device)), weights_(*model_), config_(model_->config()), device_(device) {}

  /// Returns whether the model keeps running statistics, or any other buffer.
  bool run() const {
    const Predictor logits = {"logits", [&](const Tensor& ids, int64_t cut) {
                                const Tensor values =
                                    unmasked_values(narrow(select(model_->logits(ids), 0, 0), 0, 0, cut));
                                return Prediction{values, largest_magnitude(values)};
                              }};
    for (const bool training : {false, true}) {
      model_->train(training);
      // A GPT's losses follow from its logits. A custom model's may have a separate code path for each reduction.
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
  /// Probes a loss by its difference between two sets of targets, which depends only on the logits. An added penalty,
  /// such as a load-balancing loss, may depend on later tokens, and cancels in that difference.
  Predictor from_loss(const char* name, const std::function<Tensor(const Batch&)>& loss) const {
    return {name, [this, loss](const Tensor& ids, int64_t cut) {
              const Tensor targets = probe_ids(config_.vocabulary, ids.size(1), device_, 1);
              const Tensor first = unmasked_values(loss({ids, targets, probe_positions(ids)}));
              weights_.rewind(default_generator().state().seed);
              const Tensor others = where(before_cut(ids, cut), (targets + 1) % config_.vocabulary, targets);
              return Prediction{unmasked_values(loss({ids, others, probe_positions(ids)})) - first,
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

  /// A threshold well above the model's rounding error, in any dtype, and above any noise that the seed does not fix.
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
    const Tensor rows = probe_ids(config_.vocabulary, time, device_);
    const double tolerance = tolerance_of(predictors, rows);
    // The cuts: after the first token, inside a tile of any even size, on a tile boundary, and before the last token.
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

  /// If dropout affects batch statistics or the routing to experts, any change to the batch may move the observed row.
  /// So a leak counts only if it shows under several seeds, while swapping the other rows has no effect.
  bool sees_past_cut(const Predictor& predictor, const Tensor& rows, int64_t cut, double tolerance) const {
    // The two batches agree in the first row up to the cut. In eval mode everything else differs, since the next row
    // may be later text too. In training, rows with the same prefix swap their suffixes, which keeps BatchNorm's
    // statistics.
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

  /// Cuts cannot catch a loss that leaks the target, or that scores the ids instead. Such a loss ranks the targets
  /// differently from the logits, while one with label smoothing or extra terms ranks them alike.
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
  PerturbedWeights weights_;
  const ModelConfig& config_;
  Device device_;
  Tensor short_ids_ = probe_ids(config_.vocabulary, std::min(config_.context, short_length), device_);
};

}  // namespace

void check_no_look_ahead(const ModelConfig& config, Device device) {
  if (config.context < 2) return;
  const auto try_with = [&](const ModelConfig& tried) {
    const auto forked = fork_rng();
    return LookAheadCheck(config_for_checks(tried), device).run();
  };
  const bool has_buffers = try_with(config);
  // Dropout makes batch statistics noisy, which could hide a leak, so check again without it.
  if (has_buffers && config.dropout + config.attention_dropout > 0) try_with(without_dropout(config));
}

}  // namespace flashgrad::gpt::detail
