#include "trials.h"

#include <flashgrad/flashgrad.h>

#include <mutex>

#include "../config/settings.h"
#include "probes.h"

namespace flashgrad::gpt {
namespace {

/// A layer may do something else at any position, so only a trial of the whole context clears it.
constexpr int64_t longest_tried_context = 2048;

void check_shapes(LanguageModel& model) {
  const ModelConfig& config = model.config();
  const std::string culprit = "--architecture " + config.architecture_name();
  if (model.parameters().empty()) throw Error(culprit + " has no parameters to train");

  const detail::TrialDraws trial;
  const NoGrad no_grad;
  const bool training = model.training();
  model.eval();
  // The batch and the time differ, so that a model which swaps them is caught.
  const int64_t time = std::min<int64_t>(config.context, 3);
  const Tensor ids = zeros({time == 2 ? 3 : 2, time}, {int64, model.device()});
  model.LanguageModel::next_logits(ids);
  KvCache cache;
  const Tensor next = model.next_logits(ids, &cache);
  if (!next.defined() || next.shape() != Shape{ids.size(0), config.vocabulary}) {
    throw Error(culprit + " must give [batch, vocabulary] from next_logits");
  }
  if (cache.length != 0 && cache.length != time) {
    throw Error(culprit + " must add the tokens that it caches to the cache's length, or leave that at 0");
  }
  model.train(training);
}

bool try_packing(const ModelConfig& config, Device device) {
  const detail::TrialDraws draws;
  manual_seed(0);
  const NoGrad no_grad;
  detail::AttentionProbe probe(detail::without_dropout(config), device);
  const detail::TrialWeights weights(probe);
  const TensorOptions on_device{.device = device};
  // A row of one item of `lead` tokens, and then of as many of `length` as fit.
  const auto as_alone = [&](int64_t lead, int64_t length) {
    const int64_t packed = (config.context - lead) / length * length;
    const Tensor ids = randint(0, detail::AttentionProbe::vocabulary, {1, lead + packed}, on_device);
    const Tensor positions = unsqueeze(cat({arange(lead, on_device), arange(packed, on_device) % length}), 0);
    const Tensor alone = detail::ordinary_values(probe(reshape(slice(ids, 1, lead), {-1, length})));
    const Tensor together = detail::ordinary_values(reshape(slice(probe(ids, positions), 1, lead), alone.shape()));
    return detail::largest_magnitude(together - alone) <= 1e-4 * detail::largest_magnitude(alone);
  };
  const int64_t longest = config.context - 1;
  if (longest == 0) return true;
  const int64_t few = std::min<int64_t>(longest, 7);
  probe.eval();
  // The long item meets each position one place late. In the short ones, a single stray token weighs much.
  if (!as_alone(1, longest) || !as_alone(longest % few + 1, few)) return false;

  // With no lead, a batch's statistics are the same either way. A layer's own random numbers are not.
  probe.train();
  const uint64_t draws_before = default_generator().state().draws;
  probe(zeros({2, few}, {int64, device}));
  return default_generator().state().draws != draws_before || as_alone(0, config.context < 6 ? 2 : 3);
}

}  // namespace

void detail::try_out(LanguageModel& model) {
  const ModelConfig& config = model.config();
  if (config.architecture != Architecture::registered && is_tested_attention(config.attention)) return;
  check_shapes(model);
  check_no_look_ahead(config, model.device());
}

bool detail::attention_keeps_items_apart(const ModelConfig& config, Device device) {
  if (config.context > longest_tried_context) return false;
  // Each evaluation asks.
  static std::mutex mutex;
  static std::map<std::string, bool> answers;
  const std::lock_guard lock(mutex);
  const std::string key = name(device) + to_json({.model = config});
  if (!answers.contains(key)) answers[key] = try_packing(config, device);
  return answers.at(key);
}

bool detail::build_same_model(const ModelConfig& config, const ModelConfig& other) {
  if (config.context > longest_tried_context) return false;
  const TrialDraws draws;
  const NoGrad no_grad;
  const auto logits_of = [](const ModelConfig& each) {
    manual_seed(0);
    const std::unique_ptr<LanguageModel> model = make_model(each);
    const TrialWeights weights(*model);
    const Tensor ids = randint(0, each.vocabulary, {1, each.context});
    model->train();
    const Tensor in_training = model->logits(ids);
    model->eval();
    return stack({in_training, model->logits(ids)});
  };
  return allclose(logits_of(config), logits_of(other), 0, 0);
}

}  // namespace flashgrad::gpt
