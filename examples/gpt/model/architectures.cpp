#include "architectures.h"

#include <flashgrad/ops/creation.h>
#include <flashgrad/tensor/generator.h>
#include <fmt/format.h>

#include <cmath>

#include "rope_scaling.h"

namespace flashgrad::gpt::detail {
namespace {

Parts gpt2_parts(const ModelConfig& config) {
  const nn::NormOptions options{.bias = config.bias};
  return {.make_norm = [options, width = config.width] { return std::make_unique<nn::LayerNorm>(width, options); },
          .activation = Activation::gelu,
          .tied = true,
          .embedding_deviation = 0.02,
          .reading_deviation = 0.02,
          .writing_deviation = 0.02 / std::sqrt(2 * config.layers),
          .tokens_role = {Role::embedding}};
}

Parts modern_parts(const ModelConfig& config) {
  const nn::NormOptions options{.affine = false};
  return {.make_norm = [options, width = config.width] { return std::make_unique<nn::RMSNorm>(width, options); },
          .activation = Activation::relu_squared,
          .rotary = RotaryOptions{.normalize = true},
          .normalizes_embeddings = true,
          .tied = false,
          .embedding_deviation = 1,
          .reading_deviation = 0.5 / std::sqrt(config.width),
          .writing_deviation = 0,
          // Embeddings of size 1 want larger steps.
          .tokens_role = {.kind = Role::embedding, .lr_factor = 5}};
}

Parts llama_parts(const ModelConfig& config) {
  const nn::NormOptions options{.eps = config.norm_eps};
  const RopeScaling scaling(config.rope_scaling);
  return {.make_norm = [options, width = config.width] { return std::make_unique<nn::RMSNorm>(width, options); },
          .activation = Activation::none,
          .rotary = RotaryOptions{.base = config.rope_base,
                                  .frequencies = scaling.frequencies(config.rope_base, config.head_size())},
          .score_scale = std::pow(scaling.attention_factor(), 2) / std::sqrt(config.head_size()),
          .tied = config.tied,
          .cache_grows = true,
          .embedding_deviation = config.tied ? 0.02 : 1,
          .reading_deviation = 0.5 / std::sqrt(config.width),
          .writing_deviation = 0,
          .tokens_role = {.kind = Role::embedding, .lr_factor = config.tied ? 1.0 : 5.0}};
}

Parts chosen_parts(const ModelConfig& config) {
  switch (config.architecture) {
    case Architecture::gpt2:
      return gpt2_parts(config);
    case Architecture::modern:
      return modern_parts(config);
    case Architecture::llama:
      return llama_parts(config);
    case Architecture::registered:
      break;
  }
  throw Error("--architecture " + config.registered_name + " is not a Gpt; make_model and load_any_model give it");
}

}  // namespace

Parts parts_of(const ModelConfig& config, std::optional<Device> drawn_on) {
  Parts parts = chosen_parts(config);
  parts.drawn_on = drawn_on;
  return parts;
}

nn::Linear Parts::make_linear(int64_t inputs, int64_t outputs, bool bias) const {
  return {unwritten({outputs, inputs}), bias ? unwritten({outputs}) : Tensor()};
}

nn::Embedding Parts::make_embedding(int64_t count, int64_t width) const {
  return nn::Embedding(unwritten({count, width}));
}

Tensor Parts::unwritten(const Shape& shape) const {
  // A seed's weights are those that follow one draw for each tensor, as if each layer had filled its own.
  if (drawn_on) default_generator().advance();
  // The host's memory is never taken from the system while it stays unwritten.
  return empty(shape, {.device = drawn_on.value_or(cpu)});
}

void check_gpt_shape(const ModelConfig& m) {
  if (m.head_width == 0 && m.width % m.heads != 0) {
    throw Error(fmt::format("--width {} is not divisible by --heads {}", m.width, m.heads));
  }
  if (m.heads % m.key_heads() != 0) {
    throw Error(fmt::format("--heads {} is not divisible by --kv-heads {}", m.heads, m.kv_heads));
  }
  const std::string head = m.head_width > 0 ? fmt::format("--head-size is {}", m.head_width)
                                            : fmt::format("--width {} and --heads {} give heads of size {}", m.width,
                                                          m.heads, m.head_size());
  if (m.head_size() > 256) throw Error(head + ", and attention takes at most 256");
  if (parts_of(m).rotary && m.head_size() % 2 != 0) throw Error(head + ", and rotary positions need an even size");
}

ModelSize size_of_gpt(const ModelConfig& m) {
  const Parts parts = parts_of(m);
  const int64_t queries = m.head_width > 0 ? m.attention_width() : m.width;
  const int64_t keys = m.kv_heads > 0 ? m.kv_heads * m.head_size() : queries;
  const int64_t hidden = (parts.activation == Activation::none ? 3 : 2) * m.hidden_width();
  const int64_t logits = std::min(m.vocabulary, largest_small_vocabulary);
  const int64_t rows = m.layers * (2 * queries + 2 * keys + hidden) + (parts.tied ? 1 : 2) * m.vocabulary +
                       (parts.rotary ? 0 : m.context);
  const auto width = static_cast<double>(m.width);
  const double parameters = static_cast<double>(rows) * width;
  return {.parameters = parameters,
          .multiply_adds = parameters + static_cast<double>(m.layers * m.context) * width,
          .activations = static_cast<double>(m.layers * (2 * m.width + 2 * queries + 2 * keys + hidden) + logits),
          .checkpointed_activations = static_cast<double>((2 * m.layers + 14) * m.width + logits)};
}

}  // namespace flashgrad::gpt::detail
