#include "architectures.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <sstream>

#include "../util/strings.h"

namespace flashgrad::gpt::detail {
namespace {

Traits gpt2_traits(const ModelConfig& config) {
  return {.rms_norm = false,
          .norm = {.bias = config.bias},
          .activation = Activation::gelu,
          .tied = true,
          .embedding_deviation = 0.02,
          .input_deviation = 0.02,
          .output_deviation = 0.02 / std::sqrt(2 * config.layers),
          .embedding_role = {Role::embedding}};
}

Traits modern_traits(const ModelConfig& config) {
  return {.rms_norm = true,
          .norm = {.affine = false},
          .activation = Activation::relu_squared,
          .rope = RotaryOptions{.normalize = true},
          .normalizes_embeddings = true,
          .tied = false,
          .embedding_deviation = 1,
          .input_deviation = 0.5 / std::sqrt(config.width),
          .output_deviation = 0,
          // Embeddings of unit variance need a higher learning rate.
          .embedding_role = {.kind = Role::embedding, .lr_factor = 5}};
}

Traits llama_traits(const ModelConfig& config) {
  const RopeScaling scaling(config.rope_scaling);
  return {.rms_norm = true,
          .norm = {.eps = config.norm_eps},
          .activation = Activation::swiglu,
          .rope = RotaryOptions{.base = config.rope_base,
                                .frequencies = scaling.frequencies(config.rope_base, config.head_size())},
          .score_scale = std::pow(scaling.attention_factor(), 2) / std::sqrt(config.head_size()),
          .tied = config.tied,
          .embedding_deviation = config.tied ? 0.02 : 1,
          .input_deviation = 0.5 / std::sqrt(config.width),
          .output_deviation = 0,
          .embedding_role = {.kind = Role::embedding, .lr_factor = config.tied ? 1.0 : 5.0}};
}

Error bad_scaling(const std::string& text) {
  return Error(
      fmt::format("--rope-scaling must be none, linear:FACTOR, llama3:FACTOR:LOW:HIGH:CONTEXT or "
                  "yarn:FACTOR:CONTEXT:FAST:SLOW:ATTENTION, with positive numbers, not \"{}\"",
                  text));
}

}  // namespace

Traits traits_of(const ModelConfig& config) {
  if (config.architecture == Architecture::gpt2) return gpt2_traits(config);
  return config.architecture == Architecture::modern ? modern_traits(config) : llama_traits(config);
}

ModelSize size_of_gpt(const ModelConfig& m) {
  const Traits traits = traits_of(m);
  const int64_t queries = m.head_width > 0 ? m.attention_width() : m.width;
  const int64_t keys = m.kv_heads > 0 ? m.kv_width() : queries;
  const int64_t hidden = (traits.has_gated_mlp() ? 3 : 2) * m.hidden_width();
  const int64_t logits = std::min(m.vocabulary, largest_small_vocabulary);
  const int64_t rows = m.layers * (2 * queries + 2 * keys + hidden) + (traits.tied ? 1 : 2) * m.vocabulary +
                       (traits.rope ? 0 : m.context);
  const auto width = static_cast<double>(m.width);
  const double parameters = static_cast<double>(rows) * width;
  return {.parameters = parameters,
          .multiply_adds = parameters + static_cast<double>(m.layers * m.context) * width,
          .activations = static_cast<double>(m.layers * (2 * m.width + 2 * queries + 2 * keys + hidden) + logits),
          .checkpointed_activations = static_cast<double>((2 * m.layers + 14) * m.width + logits)};
}

std::vector<std::string> RopeScaling::number_names(const std::string& kind) {
  if (kind == "none") return {};
  if (kind == "linear") return {"factor"};
  if (kind == "llama3") return {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"};
  if (kind == "yarn")
    return {"factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "attention_factor"};
  throw bad_scaling(kind);
}

RopeScaling::RopeScaling(const std::string& text) {
  std::istringstream parts(text);
  std::getline(parts, kind, ':');
  for (std::string part; std::getline(parts, part, ':');)
    numbers.push_back(parse_number<double>(part, "--rope-scaling"));
  const auto is_positive = [](double number) { return number > 0 && std::isfinite(number); };
  if (numbers.size() != number_names(kind).size() || !std::ranges::all_of(numbers, is_positive))
    throw bad_scaling(text);
}

std::vector<double> RopeScaling::frequencies(double base, int64_t head_size) const {
  if (kind == "none") return {};
  const auto size = static_cast<double>(head_size);
  const auto ramp = [](double x, double from, double to) {
    return std::clamp((x - from) / (to == from ? 0.001 : to - from), 0.0, 1.0);
  };
  std::vector<double> all;
  for (int64_t i = 0; i < head_size / 2; ++i) {
    const double plain = std::pow(base, -2 * static_cast<double>(i) / size);
    // Pairs that rotate many times within the original context stay as they are, and slow ones are divided by the
    // factor.
    double slowed = 1;
    if (kind == "llama3") slowed = 1 - ramp(numbers[3] * plain / (2 * std::numbers::pi), numbers[1], numbers[2]);
    if (kind == "yarn") {
      const auto pair_with = [&](double rotations) {
        return size * std::log(numbers[1] / (rotations * 2 * std::numbers::pi)) / (2 * std::log(base));
      };
      slowed = ramp(static_cast<double>(i), std::max(std::floor(pair_with(numbers[2])), 0.0),
                    std::min(std::ceil(pair_with(numbers[3])), size - 1));
    }
    all.push_back(std::lerp(plain, plain / numbers[0], slowed));
  }
  return all;
}

}  // namespace flashgrad::gpt::detail
