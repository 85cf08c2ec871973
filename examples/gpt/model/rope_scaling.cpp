#include "rope_scaling.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <sstream>

#include "../util/strings.h"

namespace flashgrad::gpt::detail {
namespace {

Error bad_scaling(const std::string& text) {
  return Error(
      fmt::format("--rope-scaling must be none, linear:FACTOR, llama3:FACTOR:LOW:HIGH:CONTEXT or "
                  "yarn:FACTOR:CONTEXT:FAST:SLOW:ATTENTION, with positive numbers, not \"{}\"",
                  text));
}

}  // namespace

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
    // Pairs that turn many times within the original context stay as they are, and slow ones are divided by the factor.
    double slowed = 1;
    if (kind == "llama3") slowed = 1 - ramp(numbers[3] * plain / (2 * std::numbers::pi), numbers[1], numbers[2]);
    if (kind == "yarn") {
      const auto pair_with = [&](double turns) {
        return size * std::log(numbers[1] / (turns * 2 * std::numbers::pi)) / (2 * std::log(base));
      };
      slowed = ramp(static_cast<double>(i), std::max(std::floor(pair_with(numbers[2])), 0.0),
                    std::min(std::ceil(pair_with(numbers[3])), size - 1));
    }
    all.push_back(std::lerp(plain, plain / numbers[0], slowed));
  }
  return all;
}

}  // namespace flashgrad::gpt::detail
