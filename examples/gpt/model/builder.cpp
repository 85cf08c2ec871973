// How a Gpt is put together from its parts, and how its weights are first drawn.
#include <flashgrad/flashgrad.h>

#include "../data/hash.h"
#include "../model.h"
#include "architectures.h"
#include "registry.h"

namespace flashgrad::gpt {
namespace detail {
namespace {

constexpr uint64_t matrices_in_a_block = 4;
/// By a part's place, and by direction.
constexpr const char* our_matrices[2][2] = {{"qkv", "mix"}, {"up", "down"}};

uint64_t drawn_tables(const Traits& traits) { return traits.rope ? 1 : 2; }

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
  // A seed's weights are those that follow one draw for each of the base's matrices and biases.
  first_draw_.draws += drawn_tables(traits) + (traits.tied ? 0 : 1);
  for (const char* layer : {"qkv", "mix", "up", "down"})
    first_draw_.draws += config.layers * (config.has_bias(layer) ? 2 : 1);
}

void Builder::finish() {
  unused_.clear();
  if (!drawn_on) return;
  const uint64_t draws = drawn_tables(traits) + matrices_in_a_block * config.layers;
  default_generator().set_state({first_draw_.seed, first_draw_.draws + draws});
}

// The host's memory is never taken from the system while it stays unwritten.
Tensor Builder::unwritten(const Shape& shape) const { return empty(shape, {.device = drawn_on.value_or(cpu)}); }

Tensor Builder::base_draw(uint64_t number, const Shape& shape) const {
  const Generator generator;
  generator.set_state({first_draw_.seed, first_draw_.draws + number});
  return randn(shape, {.device = drawn_on.value_or(cpu)}, generator);
}

// A part's matrices are cut, in their order, from the draw that would fill the base's. So a part changes no other's
// weights, and one with separate q, k and v starts just as ours does with qkv.
Tensor Builder::draw_for(const Site& site, Direction direction, const Shape& shape) {
  const TensorOptions on_device{.device = drawn_on.value_or(cpu)};
  if (site.place_ == Site::elsewhere) return randn(shape, on_device);
  const int64_t base_rows[2][2] = {{config.attention_width() + 2 * config.kv_width(), config.attention_width()},
                                   {(traits.has_gated_mlp() ? 2 : 1) * config.hidden_width(), config.hidden_width()}};
  const uint64_t number =
      drawn_tables(traits) + matrices_in_a_block * site.layer + 2 * uint64_t{site.place_} + direction;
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

nn::Embedding Builder::make_table(int64_t count, int64_t drawn, uint64_t draw) const {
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

void Builder::enrol(const nn::LoraLinear& layer, int64_t row_blocks) {
  linears.push_back(&layer);
  for (const Tensor& parameter : layer.parameters())
    roles.emplace_back(parameter, parameter.is(layer.weight) ? Role{Role::matrix, row_blocks} : Role{Role::other});
}

Norm Builder::make_norm() const { return frozen_under_lora(Norm(config.width, traits.norm, traits.rms_norm)); }

nn::RMSNorm Builder::make_head_norm() const {
  return frozen_under_lora(nn::RMSNorm(config.head_size(), {.eps = config.norm_eps}));
}

}  // namespace detail

// A checkpoint keeps the optimizers' moments by position, so the order of the children is part of its format.
Gpt::Gpt(const std::shared_ptr<detail::Builder>& builder) : LanguageModel(builder->config), builder_(builder) {
  // What a program's parts draw for themselves comes from another seed, and so leaves the base's weights as they are.
  const detail::AtScopeEnd finish([&] { builder->finish(); });
  const Generator::State draws = default_generator().state();
  if (builder->drawn_on) manual_seed(detail::scrambled(detail::scrambled(draws.seed) + draws.draws));

  const ModelConfig& m = config();
  const detail::Traits& traits = builder->traits;
  const int64_t rows = padded_vocabulary(m.vocabulary);
  const auto add_table = [&](const char* name, nn::Embedding table, const Role& role) {
    builder->roles.emplace_back(table.weight, role);
    return &add(name, std::move(table));
  };

  tokens_ = add_table("tokens", builder->make_table(rows, m.vocabulary, 0), traits.embedding_role);
  if (!traits.rope)
    positions_ = add_table("positions", builder->make_table(m.context, m.context, 1), {Role::embedding});
  add("blocks", detail::BlockList(*builder, blocks_));
  norm_ = &add("norm", builder->make_norm());
  // It starts at 0, and wants small steps.
  if (!traits.tied)
    head_ = add_table("head", builder->make_table(rows, 0, 0), {.kind = Role::embedding, .lr_factor = 1.0 / 3});
  stack_ = &add("stack", builder->make<Stack>(&ModelKind::stack));
  loss_ = &add("loss", builder->make<Loss>(&ModelKind::loss));

  if (builder->first_heads == nullptr && (m.attention != "causal" || m.qk_norm))
    fail("--architecture {} attends without add_heads, so {} would have no effect", m.architecture_name(),
         m.qk_norm ? "--qk-norm" : "--attention " + m.attention);
}

Gpt::Gpt(const ModelConfig& config, Device device) : Gpt(std::make_shared<detail::Builder>(config, device)) {
  to(device);
}

}  // namespace flashgrad::gpt
