// The rest of Gpt: what the trainer, the sampler and checkpoints need beyond the forward pass in gpt.cpp.
#include <flashgrad/flashgrad.h>

#include "../model.h"
#include "architectures.h"
#include "code_checks.h"

namespace flashgrad::gpt {
namespace {

bool has_vocabulary_rows(const std::string& name) { return name == "tokens.weight" || name == "head.weight"; }

/// The embedding's dtype, which stands for the whole model's.
DType dtype_of(const StateDict& weights) {
  const auto tokens = weights.find("tokens.weight");
  return tokens != weights.end() ? tokens->second.dtype() : float32;
}

}  // namespace

Pass Gpt::begin_pass(const Tensor& ids, const Tensor& positions, KvCache* cache) const {
  Pass pass(config(), ids, positions, cache);
  pass.kernel_ = kernel_;
  pass.recomputes_ = checkpoint_activations_;
  return pass;
}

Tensor Gpt::next_logits(const Tensor& ids, KvCache* cache) const {
  return output_layer().logits(select(features(begin_pass(ids, {}, cache)), 1, -1));
}

Tensor Gpt::loss(const Tensor& ids, const Tensor& targets, Reduction reduction) const {
  return Gpt::packed_loss(ids, targets, {}, reduction);
}

// Only the features are computed one document per row, so that a custom Loss still sees the packed batch.
Tensor Gpt::unpacked_loss(const Batch& batch, Reduction reduction) const {
  return loss_of(on_separate_items(batch, [&](const Batch& rows) { return features(begin_pass(rows.ids)); }), batch,
                 reduction);
}

bool Gpt::packs_items() const {
  std::call_once(builder_->checked_packing, [&] {
    builder_->packs_items = !detail::has_own_code(config()) || detail::keeps_items_apart(config(), device());
  });
  return builder_->packs_items;
}

Tensors Gpt::attention_weights(const Tensor& ids) const {
  const NoGrad no_grad;
  Tensors maps(config().layers);
  Pass pass = begin_pass(ids);
  pass.maps_ = &maps;
  features(pass);
  return maps;
}

AttentionKernel Gpt::attention_kernel(DType dtype) const {
  if (builder_->first_heads == nullptr) return AttentionKernel::automatic;
  const ModelConfig& m = config();
  const Tensor q = empty({1, m.heads, std::min<int64_t>(m.context, 4096), m.head_size()}, {dtype, device()});
  const Tensor k = narrow(q, 1, 0, m.key_heads());
  return flashgrad::attention_kernel(q, k, k, builder_->first_heads->options(begin_pass(empty({1, 1}, {int64}))));
}

Role Gpt::role(const Tensor& parameter) const {
  const auto& roles = builder_->roles;
  const auto found = std::find_if(roles.rbegin(), roles.rend(), [&](auto& entry) { return entry.first.is(parameter); });
  return found != roles.rend() ? found->second : LanguageModel::role(parameter);
}

Gpt::Gpt(const ModelConfig& config, const StateDict& weights, Device device)
    : Gpt(std::make_shared<detail::Builder>(config, std::nullopt)) {
  if (dtype_of(weights) == float64) to(float64);
  Gpt::load_weights(weights);
  to(device);
}

Gpt Gpt::adopt(const ModelConfig& config, StateDict weights, const AdoptOptions& options) {
  Gpt model(std::make_shared<detail::Builder>(config, std::nullopt));
  const DType stored = dtype_of(weights);
  model.assign_state_dict(model.padded(std::move(weights)), !options.allow_missing);
  const bool stays = stored == bfloat16 && options.keep_bfloat16 && config.architecture == Architecture::llama;
  if (!stays) model.to(stored == float64 ? float64 : float32);
  model.to(options.device);
  empty_cache(cpu);
  return model;
}

StateDict Gpt::weights() const {
  StateDict weights = state_dict();
  for (auto& [name, weight] : weights) {
    if (has_vocabulary_rows(name)) weight = narrow(detach(weight), 0, 0, config().vocabulary);
  }
  return weights;
}

StateDict Gpt::padded(StateDict weights) const {
  const NoGrad no_grad;
  const int64_t padding = tokens_->weight.size(0) - config().vocabulary;
  for (auto& [name, weight] : weights) {
    if (!has_vocabulary_rows(name)) continue;
    if (weight.shape() != Shape{config().vocabulary, config().width})
      fail("Gpt: {} must be [{}, {}], not {}", name, config().vocabulary, config().width, to_string(weight.shape()));
    if (padding > 0) weight = pad(weight, {0, 0, 0, padding});
  }
  return weights;
}

void Gpt::load_weights(const StateDict& weights) { load_state_dict(padded(weights)); }

StateDict Gpt::weights_for(const ModelConfig& tuned) const {
  StateDict kept = weights();
  for (const auto& [name, parameter] : config().lora > 0 ? named_parameters() : nn::NamedTensors()) {
    for (const nn::LoraLinear* layer : builder_->linears) {
      if (parameter.is(layer->weight)) kept[name] = layer->merged_weight();
      if (parameter.is(layer->lora_a) || parameter.is(layer->lora_b)) kept.erase(name);
    }
  }
  if (tuned.attention == config().attention) return kept;
  std::erase_if(kept, [](const auto& weight) { return weight.first.find(".attention.") != std::string::npos; });
  return kept;
}

int64_t padded_vocabulary(int64_t vocabulary) {
  const int64_t multiple = vocabulary > 1024 ? 64 : 8;
  return (vocabulary + multiple - 1) / multiple * multiple;
}

}  // namespace flashgrad::gpt
