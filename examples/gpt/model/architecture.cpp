#include "architecture.h"

#include <fmt/format.h>

#include <cmath>

namespace flashgrad::gpt::detail {
namespace {

Parts gpt2_parts(const ModelConfig& config) {
  const nn::NormOptions options{.bias = config.bias};
  return {.make_norm = [options, width = config.width] { return std::make_unique<nn::LayerNorm>(width, options); },
          .activation = Activation::gelu,
          .rotary = false,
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
          .rotary = true,
          .tied = false,
          .embedding_deviation = 1,
          .reading_deviation = 0.5 / std::sqrt(config.width),
          .writing_deviation = 0,
          // Embeddings of size 1 want larger steps.
          .tokens_role = {.kind = Role::embedding, .lr_factor = 5}};
}

}  // namespace

Parts parts_of(const ModelConfig& config) {
  switch (config.architecture) {
    case Architecture::gpt2:
      return gpt2_parts(config);
    case Architecture::modern:
      return modern_parts(config);
    case Architecture::registered:
      break;
  }
  throw Error("--architecture " + config.registered_name + " is not a Gpt; make_model and load_any_model give it");
}

void check_gpt_shape(const ModelConfig& m) {
  if (m.width % m.heads != 0) throw Error(fmt::format("--width {} is not divisible by --heads {}", m.width, m.heads));
  if (m.heads % m.key_heads() != 0) {
    throw Error(fmt::format("--heads {} is not divisible by --kv-heads {}", m.heads, m.kv_heads));
  }
  const std::string head =
      fmt::format("--width {} and --heads {} give heads of size {}", m.width, m.heads, m.head_size());
  if (m.head_size() > 256) throw Error(head + ", and attention takes at most 256");
  if (parts_of(m).rotary && m.head_size() % 2 != 0) throw Error(head + ", and rotary positions need an even size");
}

ModelSize size_of_gpt(const ModelConfig& m) {
  const Parts parts = parts_of(m);
  const int64_t keys = m.kv_heads > 0 ? m.kv_heads * m.head_size() : m.width;
  const int64_t rows =
      m.layers * (10 * m.width + 2 * keys) + (parts.tied ? 1 : 2) * m.vocabulary + (parts.rotary ? 0 : m.context);
  const auto width = static_cast<double>(m.width);
  const double parameters = static_cast<double>(rows) * width;
  return {.parameters = parameters,
          .multiply_adds = parameters + static_cast<double>(m.layers * m.context) * width,
          .activations = static_cast<double>(m.layers * (12 * m.width + 2 * keys) + m.vocabulary),
          .checkpointed_activations = static_cast<double>((2 * m.layers + 14) * m.width + m.vocabulary)};
}

}  // namespace flashgrad::gpt::detail
