#include "probes.h"

#include <flashgrad/flashgrad.h>

#include <cmath>

#include "../attention_registry.h"
#include "architecture.h"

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
