// How a Gpt is assembled from its parts, and how its weights are initialised.
#include <flashgrad/flashgrad.h>

#include "../data/hash.h"
#include "../model.h"
#include "architectures.h"
#include "registry.h"

namespace flashgrad::gpt {
namespace detail {
namespace {

constexpr uint64_t matrices_in_a_block = 4;
/// Indexed by the part (attention or MLP), and then by direction (input or output).
constexpr const char* our_matrices[2][2] = {{"qkv", "mix"}, {"up", "down"}};

uint64_t drawn_embeddings(const Traits& traits) { return traits.rope ? 1 : 2; }

/// The blocks, named "0", "1" and so on.
struct BlockList : nn::Module {
  BlockList(Builder& builder, Blocks& blocks) {
    for (int64_t layer = 0; layer < builder.config.layers; ++layer)
      blocks.emplace_back(add(std::to_string(layer), builder.make<Block>(&ModelKind::block, layer)));
  }
};

const ModelConfig& checked_gpt(const ModelConfig& config) {
  config.check();
  if (config.is_gpt()) return config;
  throw Error("--architecture " + config.registered_name + " is not a Gpt; make_model and load_any_model give it");
}

}  // namespace

Builder::Builder(const ModelConfig& config, std::optional<Device> drawn_on)
    : config(checked_gpt(config)),
      traits(traits_of(config)),
      drawn_on(drawn_on),
      kind_(model_registry().at(config.architecture_name())),
      first_draw_(default_generator().state()) {
  // Skips one draw for each of the base's matrices and biases. This offset is part of which weights a seed gives.
  first_draw_.draws += drawn_embeddings(traits) + (traits.tied ? 0 : 1);
  for (const char* layer : {"qkv", "mix", "up", "down"})
    first_draw_.draws += config.layers * (config.has_bias(layer) ? 2 : 1);
}

void Builder::finish() {
  unused_.clear();
  if (!drawn_on) return;
  const uint64_t draws = drawn_embeddings(traits) + matrices_in_a_block * config.layers;
  default_generator().set_state({first_draw_.seed, first_draw_.draws + draws});
}

// The system commits host memory only when it is written, so weights that will be replaced cost nothing.
Tensor Builder::unwritten(const Shape& shape) const { return empty(shape, {.device = drawn_on.value_or(cpu)}); }

Tensor Builder::base_draw(uint64_t number, const Shape& shape) const {
  const Generator generator;
  generator.set_state({first_draw_.seed, first_draw_.draws + number});
  return randn(shape, {.device = drawn_on.value_or(cpu)}, generator);
}

// A part's matrices are sliced, in order, from the random draw that would fill the base's matrix. So replacing a part
// changes no other weights, which pairs a sweep's runs, and separate q, k and v layers start with the values of a fused
// qkv.
Tensor Builder::draw_for(const Site& site, Direction direction, const Shape& shape) {
  const TensorOptions on_device{.device = drawn_on.value_or(cpu)};
  if (site.place_ == Site::elsewhere) return randn(shape, on_device);
  const int64_t base_rows[2][2] = {{config.attention_width() + 2 * config.kv_width(), config.attention_width()},
                                   {(traits.has_gated_mlp() ? 2 : 1) * config.hidden_width(), config.hidden_width()}};
  const uint64_t number =
      drawn_embeddings(traits) + matrices_in_a_block * site.layer + 2 * uint64_t{site.place_} + direction;
  if (!unused_.contains(number))
    unused_[number] = base_draw(number, {base_rows[site.place_][direction] * config.width});

  Tensor& unused = unused_[number];
  const int64_t count = shape[0] * shape[1];
  if (count > unused.numel()) return randn(shape, on_device);
  Tensor taken = reshape(slice(unused, 0, 0, count), shape);
  unused = count < unused.numel() ? slice(unused, 0, count) : empty({0});
  return taken;
}

template <class Layer>
Layer Builder::frozen_under_lora(Layer layer) const {
  layer.freeze(config.lora > 0);
  return layer;
}

nn::Embedding Builder::make_embedding(int64_t count, int64_t drawn, uint64_t draw) const {
  const Tensor weight = unwritten({count, config.width});
  if (drawn_on) fill_(weight, 0);
  if (drawn_on && drawn > 0)
    add_(narrow(weight, 0, 0, drawn), base_draw(draw, {drawn, config.width}), traits.embedding_deviation);
  return frozen_under_lora(nn::Embedding(weight));
}

nn::LoraLinear Builder::make_linear(const Site& site, int64_t inputs, int64_t outputs, Direction direction) {
  if (inputs < 1 || outputs < 1)
    fail("--architecture {}: a linear layer cannot have {} inputs and {} outputs", kind_.name, inputs, outputs);
  const Tensor weight = unwritten({outputs, inputs});
  const double deviation = direction == input ? traits.input_deviation : traits.output_deviation;
  if (drawn_on) add_(fill_(weight, 0), draw_for(site, direction, weight.shape()), deviation);
  const bool has_bias =
      site.place_ == Site::elsewhere ? config.bias : config.has_bias(our_matrices[site.place_][direction]);
  return {nn::Linear(weight, has_bias ? zeros({outputs}, like(weight)) : Tensor()), config.lora};
}

void Builder::record(const nn::LoraLinear& layer, int64_t row_blocks) {
  linears.push_back(&layer);
  for (const Tensor& parameter : layer.parameters())
    roles.emplace_back(parameter, parameter.is(layer.weight) ? Role{Role::matrix, row_blocks} : Role{Role::other});
}

Norm Builder::make_norm() const { return frozen_under_lora(Norm(config.width, traits.norm, traits.rms_norm)); }

nn::RMSNorm Builder::make_head_norm() const {
  return frozen_under_lora(nn::RMSNorm(config.head_size(), {.eps = config.norm_eps}));
}

}  // namespace detail

// A checkpoint stores the optimizers' state by position, so the order of the children is part of its format.
Gpt::Gpt(const std::shared_ptr<detail::Builder>& builder) : LanguageModel(builder->config), builder_(builder) {
  // Custom parts' own random initialisation uses another seed, so that it leaves the base's weights unchanged.
  const detail::AtScopeEnd finish([&] { builder->finish(); });
  const Generator::State draws = default_generator().state();
  if (builder->drawn_on) manual_seed(detail::scrambled(detail::scrambled(draws.seed) + draws.draws));

  const ModelConfig& m = config();
  const detail::Traits& traits = builder->traits;
  const int64_t rows = padded_vocabulary(m.vocabulary);
  const auto add_embedding = [&](const char* name, nn::Embedding embedding, const Role& role) {
    builder->roles.emplace_back(embedding.weight, role);
    return &add(name, std::move(embedding));
  };

  tokens_ = add_embedding("tokens", builder->make_embedding(rows, m.vocabulary, 0), traits.embedding_role);
  if (!traits.rope)
    positions_ = add_embedding("positions", builder->make_embedding(m.context, m.context, 1), {Role::embedding});
  add("blocks", detail::BlockList(*builder, blocks_));
  norm_ = &add("norm", builder->make_norm());
  // An untied LM head starts at 0, and needs a lower learning rate.
  if (!traits.tied)
    head_ = add_embedding("head", builder->make_embedding(rows, 0, 0), {.kind = Role::embedding, .lr_factor = 1.0 / 3});
  stack_ = &add("stack", builder->make<Stack>(&ModelKind::stack));
  loss_ = &add("loss", builder->make<Loss>(&ModelKind::loss));

  if (builder->first_heads == nullptr && (m.attention != "causal" || m.qk_norm))
    fail("--architecture {} does not call add_heads, so {} would have no effect", m.architecture_name(),
         m.qk_norm ? "--qk-norm" : "--attention " + m.attention);
}

Gpt::Gpt(const ModelConfig& config, Device device) : Gpt(std::make_shared<detail::Builder>(config, device)) {
  to(device);
}

}  // namespace flashgrad::gpt
