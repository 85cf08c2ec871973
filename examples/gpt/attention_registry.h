// The names that --attention takes. docs/own-models.md is the guide.
#pragma once

#include "model/layer_attention.h"

namespace flashgrad::gpt {

/// A LayerAttention with nothing to learn.
std::unique_ptr<LayerAttention> fixed_attention(Variant variant);

/// The layer for which a LayerAttention is wanted.
struct AttentionSite {
  ModelConfig config;
  int64_t layer = 0;
  double argument = 0;
};

/// The positive number after the colon in a name such as "window:128".
struct AttentionArgument {
  std::string label;  ///< for the help; empty if the name takes no number
  bool whole = false;
  std::optional<double> by_default;
};

struct AttentionKind {
  std::string name;
  AttentionArgument argument;
  std::string help;
  std::function<std::unique_ptr<LayerAttention>(const AttentionSite&)> make;
  std::vector<Setting> settings{};

  /// As in "window:N" or "softcap[:CAP]".
  std::string usage() const;
};

/// Call it before any thread builds a model. It replaces any of ours that has the same name. It returns true, so that
/// it can initialise a variable at file scope.
bool register_attention(AttentionKind kind);
/// Ours, and then those that were registered.
std::vector<AttentionKind> attention_kinds();

std::unique_ptr<LayerAttention> make_attention(const ModelConfig& config, int64_t layer);

namespace detail {
/// The number in an --attention such as "window:128". Throws, with the choices, unless a kind takes that text.
double attention_argument(const std::string& text);
}  // namespace detail

}  // namespace flashgrad::gpt
