#include "code_checks.h"

#include <flashgrad/flashgrad.h>

#include <cmath>

#include "../attention_registry.h"
#include "registry.h"

namespace flashgrad::gpt::detail {
namespace {

/// A layer may behave differently at any position, so a check must cover the whole context. Longer ones are skipped.
constexpr int64_t longest_checked_context = 2048;

bool has_own_attention(const ModelConfig& config) {
  return !attention_registry().is_built_in(attention_name(config.attention));
}

Tensor perturbed(const Tensor& weight) {
  const Tensor noise = randn(weight.shape(), like(weight));
  const int64_t inputs = weight.dim() < 2 ? 1 : weight.numel() / weight.size(0);
  if (inputs > 1) return weight + noise * (0.5 / std::sqrt(inputs));
  // A gain or a rate may have to stay in its range, so only values near 0 get noise. Clamping opens a gate that starts
  // saturated, but values large enough to be a mask are left alone.
  const Tensor size = abs(weight);
  return where(size < 0.05, weight + 0.1 + 0.2 * abs(noise), where(size < 30, clamp(weight, -2, 2), weight));
}

/// Calls each of the model's functions once, so that the checks within them can throw.
void check_shapes(LanguageModel& model) {
  const ModelConfig& config = model.config();
  if (model.parameters().empty()) throw Error("it has no parameters to train");
  // The batch and the time differ, so that a model which swaps them is caught.
  const int64_t time = std::min<int64_t>(config.context, 3);
  const Tensor ids = zeros({time == 2 ? 3 : 2, time}, {int64, model.device()});
  {
    const NoGrad no_grad;
    model.eval();
    model.LanguageModel::next_logits(ids);
    KvCache cache;
    const Tensor next = model.next_logits(ids, &cache);
    if (!next.defined() || next.shape() != Shape{ids.size(0), config.vocabulary})
      throw Error("it must give [batch, vocabulary] from next_logits");
    if (cache.length != 0 && cache.length != time)
      throw Error("its next_logits must add the tokens that it caches to cache->length, or leave that at 0");
  }
  model.train();
  model.training_losses({ids, ids});
}

/// Code that trains well may still give other logits after a save and load, or from the KV cache.
void check_same_logits(const ModelConfig& config, Device device) {
  const NoGrad no_grad;
  const ModelConfig merged = config_for_checks(config);
  ModelConfig tried = merged;
  tried.lora = config.lora;
  const std::unique_ptr<LanguageModel> model = make_model(tried, device);
  if (config.lora > 0) model->freeze(false);  // so that the pretrained weights are perturbed too
  const PerturbedWeights weights(*model);
  const int64_t time = std::min<int64_t>(config.context, 40);
  const Tensor ids = randint(0, tried.vocabulary, {2, time}, {.device = device});
  const auto logits_of = [&](LanguageModel& each) {
    each.eval();
    return unmasked_values(each.logits(ids));
  };
  // A part may compute in 16 bits, or draw random numbers, so the model's own noise sets the tolerance.
  const Tensor before_nudge = logits_of(*model);
  weights.nudge();
  const Tensor expected = logits_of(*model);
  const double tolerance = 1e-4 * largest_magnitude(expected) + 8 * largest_magnitude(expected - before_nudge);

  if (largest_magnitude(logits_of(*make_model(merged, model->weights_for(merged), device)) - expected) > tolerance) {
    fail("{} gives other logits once it is saved and loaded. Declare each tensor with add, parameter or buffer{}",
         name_own_code(config), config.lora > 0 ? ". Under --lora, call a layer instead of reading its weight" : "");
  }
  if (!config.is_gpt() || config.registered_name.empty()) return;
  KvCache cache;
  for (int64_t start = 0, end = (time + 1) / 2; end <= time; start = end++) {  // a prompt, and then single tokens
    const Tensor found = unmasked_values(model->next_logits(slice(ids, 1, start, end), &cache));
    if (largest_magnitude(found - select(expected, 1, end - 1)) <= tolerance) continue;
    fail(
        "{} gives other logits token by token than in one pass, so sampling would be wrong. Keep what a part needs of "
        "earlier tokens with pass.remember, and count positions from pass.start()",
        name_own_code(config));
  }
}

}  // namespace

PerturbedWeights::PerturbedWeights(const nn::Module& module) {
  const NoGrad no_grad;
  for (const auto& [name, buffer] : module.named_buffers()) buffers_.emplace_back(buffer, clone(buffer));
  for (const Tensor& weight : module.parameters()) {
    if (!weight.requires_grad() || weight.numel() == 0) continue;
    parameters_.emplace_back(weight, clone(weight));
    copy_(weight, perturbed(weight));
  }
}

PerturbedWeights::~PerturbedWeights() {
  const NoGrad no_grad;
  for (const Saved* saved : {&parameters_, &buffers_}) {
    for (const auto& [tensor, first] : *saved) copy_(tensor, first);
  }
}

void PerturbedWeights::rewind(uint64_t seed) const {
  const NoGrad no_grad;
  for (const auto& [buffer, first] : buffers_) copy_(buffer, first);
  manual_seed(seed);
}

void PerturbedWeights::nudge() const {
  const NoGrad no_grad;
  for (const auto& [weight, first] : parameters_) mul_(weight, 1 + 1e-5);
}

bool has_own_code(const ModelConfig& config) { return !config.registered_name.empty() || has_own_attention(config); }

std::string name_own_code(const ModelConfig& config) {
  std::string attention = "--attention " + config.attention;
  if (config.registered_name.empty()) return attention;
  return "--architecture " + config.registered_name + (has_own_attention(config) ? " with " + attention : "");
}

ModelConfig config_for_checks(ModelConfig config) {
  if (!config.is_gpt()) return config;
  constexpr int64_t small = 64;
  const ModelKind& kind = model_registry().at(config.architecture_name());
  config.lora = 0;  // Frozen weights would not be perturbed.
  config.vocabulary = std::min(config.vocabulary, config.registered_name.empty() ? small : 1024);
  if (!kind.mlp && !kind.block) config.mlp_width = std::min(config.hidden_width(), small);
  return config;
}

ModelConfig without_dropout(ModelConfig config) {
  config.dropout = config.attention_dropout = 0;
  return config;
}

Tensor unmasked_values(const Tensor& x) {
  const Tensor values = to(detach(x), float64);
  return where(abs(values) < 1e4, values, 0);
}

double largest_magnitude(const Tensor& x) { return max(abs(x)).item(); }

void check_custom_code(const ModelConfig& config, Device device) {
  if (!has_own_code(config)) return;
  const auto forked = fork_rng();
  try {
    check_shapes(*make_model(config_for_checks(config), device));
    check_no_look_ahead(config, device);
    check_same_logits(config, device);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    // An op's own error does not say whose code called it.
    if (std::string_view(error.what()).starts_with("--")) throw;
    throw Error(name_own_code(config) + ": " + error.what());
  }
}

bool keeps_items_apart(const ModelConfig& config, Device device) {
  if (config.context > longest_checked_context) return false;
  const auto forked = fork_rng();
  const NoGrad no_grad;
  const Autocast full_precision(float32);
  const std::unique_ptr<LanguageModel> model = make_model(without_dropout(config_for_checks(config)), device);
  const PerturbedWeights weights(*model);
  const TensorOptions on_device{.device = device};
  // A row of one item of `lead` tokens, and then of as many of `length` as fit.
  const auto as_alone = [&](int64_t lead, int64_t length) {
    const int64_t packed = (config.context - lead) / length * length;
    const Tensor ids = randint(0, model->config().vocabulary, {1, lead + packed}, on_device);
    const Tensor positions = unsqueeze(cat({arange(lead, on_device), arange(packed, on_device) % length}), 0);
    const auto as_rows = [&](const Tensor& x) { return reshape(slice(x, 1, lead), {-1, length}); };
    const Tensor alone = unmasked_values(model->loss(as_rows(ids), as_rows(ids), Reduction::none));
    const Tensor together = unmasked_values(as_rows(model->packed_loss(ids, ids, positions, Reduction::none)));
    return largest_magnitude(together - alone) <= 1e-4 * largest_magnitude(alone);
  };
  const int64_t longest = config.context - 1;
  if (longest == 0) return true;
  const int64_t few = std::min<int64_t>(longest, 7);
  model->eval();
  // The long item is shifted by one at every position. In the short ones, a leak from a single token shows clearly.
  if (!as_alone(1, longest) || !as_alone(longest % few + 1, few)) return false;

  // With no leading item, batch statistics are the same packed or not. Random numbers are not, so a layer that draws
  // any skips this comparison.
  model->train();
  const uint64_t draws_before = default_generator().state().draws;
  model->logits(zeros({2, few}, {int64, device}));
  return default_generator().state().draws != draws_before || as_alone(0, config.context < 6 ? 2 : 3);
}

bool build_same_model(const ModelConfig& config, const ModelConfig& other) {
  if (config.context > longest_checked_context) return false;
  const NoGrad no_grad;
  const auto logits_of = [](const ModelConfig& each) {
    const auto forked = fork_rng();
    const std::unique_ptr<LanguageModel> model = make_model(each);
    const PerturbedWeights weights(*model);
    const Tensor ids = randint(0, each.vocabulary, {1, each.context});
    model->train();
    const Tensor in_training = model->logits(ids);
    model->eval();
    return stack({in_training, model->logits(ids)});
  };
  return allclose(logits_of(config), logits_of(other), 0, 0);
}

}  // namespace flashgrad::gpt::detail
