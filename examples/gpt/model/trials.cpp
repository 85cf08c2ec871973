#include "trials.h"
#include <flashgrad/flashgrad.h>
#include <cmath>
#include <mutex>
#include "../attention_registry.h"
#include "../config/settings.h"
#include "architectures.h"

namespace flashgrad::gpt::detail {
namespace {

Tensor disturbed(const Tensor& weight) {
  const Tensor noise = randn(weight.shape(), like(weight));
  const int64_t inputs = weight.dim() < 2 ? 1 : weight.numel() / weight.size(0);
  if (inputs > 1) return weight + noise * (0.5 / std::sqrt(inputs));
  // A gain or a rate may have to stay in its range, so only those near 0 move at random. A gate that starts shut is
  // opened, but what is as large as a mask stays.
  const Tensor size = abs(weight);
  return where(size < 0.05, weight + 0.1 + 0.2 * abs(noise), where(size < 30, clamp(weight, -2, 2), weight));
}

}  // namespace

TrialWeights::TrialWeights(const nn::Module& module) {
  const NoGrad no_grad;
  for (const auto& [name, buffer] : module.named_buffers()) buffers_.emplace_back(buffer, clone(buffer));
  for (const Tensor& weight : module.parameters()) {
    if (!weight.requires_grad() || weight.numel() == 0) continue;
    parameters_.emplace_back(weight, clone(weight));
    copy_(weight, disturbed(weight));
  }
}

TrialWeights::~TrialWeights() {
  const NoGrad no_grad;
  for (const Saved* saved : {&parameters_, &buffers_}) {
    for (const auto& [tensor, first] : *saved) copy_(tensor, first);
  }
}

void TrialWeights::rewind(uint64_t seed) const {
  const NoGrad no_grad;
  for (const auto& [buffer, first] : buffers_) copy_(buffer, first);
  manual_seed(seed);
}

void TrialWeights::nudge() const {
  const NoGrad no_grad;
  for (const auto& [weight, first] : parameters_) mul_(weight, 1 + 1e-5);
}

AttentionProbe::AttentionProbe(const ModelConfig& config, Device device)
    : config_(config),
      rotary_(parts_of(config).rotary),
      inputs_(randn({vocabulary, config.width}, {.device = device})),
      qkv_(randn({vocabulary, (config.heads + 2 * config.key_heads()) * config.head_size()}, {.device = device})) {
  if (rotary_) rotary_->heads = config.heads + config.key_heads();
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    layers_.push_back(&static_cast<LayerAttention&>(add_owned(std::to_string(layer), make_attention(config, layer))));
  }
  to(device);
}

Tensor AttentionProbe::operator()(const Tensor& ids, const Tensor& positions) const {
  const LayerPass pass =
      positions.defined() ? LayerPass::packed(config_.context, positions) : LayerPass{.context = config_.context};
  const Tensor x = embedding(ids, inputs_);
  Tensor qkv = unflatten(embedding(ids, qkv_), 2, {-1, config_.head_size()});
  if (rotary_) qkv = rotary(qkv, *rotary_);
  Tensor total;
  for (const LayerAttention* layer : layers_) {
    const AttentionOptions options{.variant = layer->variant() & pass.within_items,
                                   .causal = true,
                                   .dropout = training() ? config_.attention_dropout : 0};
    const Tensor attended = layer->attend({x, qkv, config_.heads, options, pass});
    total = total.defined() ? total + attended : attended;
  }
  return total;
}

ModelConfig without_dropout(ModelConfig config) {
  config.dropout = config.attention_dropout = 0;
  return config;
}

Tensor ordinary_values(const Tensor& x) {
  const Tensor values = to(detach(x), float64);
  return where(abs(values) < 1e4, values, 0);
}

double largest_magnitude(const Tensor& x) { return max(abs(x)).item(); }

}  // namespace flashgrad::gpt::detail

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
