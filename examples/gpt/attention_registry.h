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
  std::vector<OwnSetting> settings{};
  /// Gives way to any other kind of this name. Ours do, but for causal, alibi, softcap, window and relative.
  bool replaceable = false;

  /// As in "window:N" or "softcap[:CAP]".
  std::string usage() const;
};

/// Call it before any thread builds a model. It returns true, so that it can initialise a variable at file scope.
bool register_attention(AttentionKind kind);
/// In the order of their names.
std::vector<AttentionKind> attention_kinds();

/// Throws, with the choices, unless `text` is a registered name with the number that it takes.
void check_attention_name(const std::string& text);
std::unique_ptr<LayerAttention> make_attention(const ModelConfig& config, int64_t layer);

namespace detail {
/// The kind that a text such as "window:128" names, or null.
const AttentionKind* find_attention_kind(const std::string& text);
}  // namespace detail

}  // namespace flashgrad::gpt
