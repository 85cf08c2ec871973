// How a Gpt is put together, and how its weights come and go.
#include <fmt/format.h>

#include "../model.h"
#include "parts.h"

namespace flashgrad::gpt {
namespace {

bool has_vocabulary_rows(const std::string& name) { return name == "tokens.weight" || name == "head.weight"; }

/// That of the embedding, which the others follow.
DType dtype_of(const StateDict& weights) {
  const auto tokens = weights.find("tokens.weight");
  return tokens != weights.end() ? tokens->second.dtype() : float32;
}

}  // namespace

Gpt::Gpt(Unfilled, const ModelConfig& config, const detail::Parts& parts)
    : LanguageModel(config),
      tokens_(add("tokens", parts.make_embedding(padded_vocabulary(config.vocabulary), config.width))),
      positions_(parts.rotary ? nullptr : &add("positions", parts.make_embedding(config.context, config.width))),
      blocks_(add("blocks", nn::ModuleList<detail::Block>(
                                config.layers, [&](int64_t layer) { return detail::Block(config, parts, layer); }))),
      norm_(static_cast<nn::Norm&>(add_owned("norm", parts.make_norm()))),
      head_(parts.tied ? nullptr : &add("head", parts.make_linear(config.width, tokens_.weight.size(0), false))),
      tokens_role_(parts.tokens_role),
      normalizes_embeddings_(parts.normalizes_embeddings),
      cache_grows_(parts.cache_grows) {
  if (config.lora == 0) return;
  freeze();
  for (const detail::Block& block : blocks_) block.thaw_adapters();
}

Gpt::Gpt(const ModelConfig& config, Device device) : Gpt(Unfilled{}, config, detail::parts_of(config, device)) {
  to(device);
  nn::init::zeros_(tokens_.weight);
  if (head_ != nullptr) nn::init::zeros_(head_->weight);
  const double deviation = detail::parts_of(config).embedding_deviation;
  nn::init::normal_(Gpt::weights().at("tokens.weight"), 0, deviation);
  if (positions_ != nullptr) nn::init::normal_(positions_->weight, 0, deviation);
  for (const detail::Block& block : blocks_) block.draw_weights();
}

Gpt::Gpt(const ModelConfig& config, const StateDict& weights, Device device)
    : Gpt(Unfilled{}, config, detail::parts_of(config)) {
  if (dtype_of(weights) == float64) to(float64);
  Gpt::load_weights(weights);
  to(device);
}

Gpt detail::GptLoader::adopt(const ModelConfig& config, StateDict weights, Device device, bool keep_bfloat16,
                             bool partly) {
  Gpt model(Gpt::Unfilled{}, config, parts_of(config));
  const DType stored = dtype_of(weights);
  model.assign_state_dict(model.padded(std::move(weights)), !partly);
  const bool stays = stored == bfloat16 && keep_bfloat16 && config.architecture == Architecture::llama;
  if (!stays) model.to(stored == float64 ? float64 : float32);
  model.to(device);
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
  const int64_t padding = tokens_.weight.size(0) - config().vocabulary;
  for (auto& [name, weight] : weights) {
    if (!has_vocabulary_rows(name)) continue;
    if (weight.shape() != Shape{config().vocabulary, config().width}) {
      throw Error(fmt::format("Gpt: {} must be [{}, {}], not {}", name, config().vocabulary, config().width,
                              to_string(weight.shape())));
    }
    if (padding > 0) weight = pad(weight, {0, 0, 0, padding});
  }
  return weights;
}

void Gpt::load_weights(const StateDict& weights) { load_state_dict(padded(weights)); }

StateDict Gpt::weights_for(const ModelConfig& tuned) const {
  StateDict kept = weights();
  for (int64_t layer = 0; config().lora > 0 && layer < config().layers; ++layer) {
    for (const auto& [name, linear] : blocks_[layer].linears()) {
      const std::string prefix = fmt::format("blocks.{}.{}.", layer, name);
      kept[prefix + "weight"] = linear->merged_weight();
      kept.erase(prefix + "lora_a");
      kept.erase(prefix + "lora_b");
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
