#include "trials.h"

#include <flashgrad/flashgrad.h>

#include "../attention_registry.h"

namespace flashgrad::gpt {

void detail::try_out(LanguageModel& model) {
  const ModelConfig& config = model.config();
  const std::string culprit = "--architecture " + config.architecture_name();
  if (model.parameters().empty()) throw Error(culprit + " has no parameters to train");

  const TrialDraws trial;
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

bool detail::attention_keeps_items_apart(const ModelConfig& config) {
  const int64_t time = std::min<int64_t>(config.context, 7);
  const int64_t second = time / 2;
  const TrialDraws trial;
  manual_seed(0);
  const NoGrad no_grad;
  const Tensor x = randn({1, time, config.width});
  const Tensor qkv = randn({1, time, config.heads + 2 * config.key_heads(), config.head_size()});
  const Tensor positions = unsqueeze(cat({arange(second), arange(time - second)}), 0);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const std::unique_ptr<LayerAttention> attention = make_attention(config, layer);
    attention->eval();
    // A weight that starts at zero would hide what flows through it.
    for (const Tensor& weight : attention->parameters()) add_(weight, randn(weight.shape()) * 0.02);
    const auto attend = [&](int64_t from, const LayerPass& pass) {
      const AttentionOptions options{.variant = attention->variant() & pass.within_items, .causal = true};
      return attention->attend({slice(x, 1, from), slice(qkv, 1, from), config.heads, options, pass});
    };
    const Tensor packed = attend(0, LayerPass::packed(config.context, positions));
    if (!allclose(slice(packed, 1, second), attend(second, {.context = config.context}), 1e-4, 1e-4)) return false;
  }
  return true;
}

}  // namespace flashgrad::gpt
