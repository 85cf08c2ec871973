// --rope-scaling: how rotary positions are stretched for a longer context. This header is not installed.
#pragma once

#include <vector>

#include "model_config.h"

namespace flashgrad::gpt::detail {

/// A kind and its numbers, as in "llama3:8:1:4:8192".
struct RopeScaling {
  /// Throws with the choices.
  explicit RopeScaling(const std::string& text);

  /// The names that transformers has for a kind's numbers, in their order. Throws for an unknown kind.
  static std::vector<std::string> number_names(const std::string& kind);

  /// Empty if they are the plain powers of the base.
  std::vector<double> frequencies(double base, int64_t head_size) const;
  /// What multiplies the queries, and the keys too.
  double attention_factor() const { return kind == "yarn" ? numbers[4] : 1; }

  std::string kind;
  std::vector<double> numbers;
};

}  // namespace flashgrad::gpt::detail
