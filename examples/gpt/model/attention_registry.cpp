#include "../attention_registry.h"

#include <cmath>

#include "registry.h"

namespace flashgrad::gpt {

// The built-in kinds, from the files in attention/.
std::vector<AttentionKind> score_and_mask_variants();
AttentionKind gated_attention();
AttentionKind sink_attention();
AttentionKind forgetting_attention();
AttentionKind differential_attention();
AttentionKind delta_attention();
AttentionKind hybrid_attention();

namespace {

class FixedAttention : public VariantAttention {
 public:
  explicit FixedAttention(Variant variant) : variant_(std::move(variant)) {}
  Variant variant() const override { return variant_; }

 private:
  Variant variant_;
};

std::vector<AttentionKind> built_in_attention() {
  std::vector<AttentionKind> kinds = score_and_mask_variants();
  kinds.insert(kinds.end(), {gated_attention(), sink_attention(), forgetting_attention(), differential_attention(),
                             delta_attention(), hybrid_attention()});
  return kinds;
}

}  // namespace

detail::Registry<AttentionKind>& detail::attention_registry() {
  static Registry<AttentionKind> registry("--attention", built_in_attention());
  return registry;
}

double detail::attention_argument(const std::string& text) {
  const AttentionKind& kind = attention_registry().at(attention_name(text));
  const AttentionArgument& argument = kind.argument;
  const bool given = text.size() > kind.name.size();
  if (!given && (argument.label.empty() || argument.by_default)) return argument.by_default.value_or(0);
  if (!given || argument.label.empty())
    throw Error("--attention is written " + kind.usage() + ", not \"" + text + "\"");

  const std::string number = text.substr(kind.name.size() + 1);
  const std::string what = argument.label + " in --attention " + kind.usage();
  const auto value = detail::parse_number<double>(number, what);
  if (!(value > 0 && value <= 1e6)) throw Error(what + " must be above 0 and at most 1e6, not " + number);
  if (argument.whole && value != std::floor(value)) throw Error(what + " must be a whole number, not " + number);
  return value;
}

std::unique_ptr<LayerAttention> fixed_attention(Variant variant) {
  return std::make_unique<FixedAttention>(std::move(variant));
}

std::string AttentionKind::usage() const {
  if (argument.label.empty()) return name;
  return argument.by_default ? name + "[:" + argument.label + "]" : name + ":" + argument.label;
}

bool register_attention(AttentionKind kind) {
  if (!kind.make) throw Error("register_attention: \"" + kind.name + "\" has no `make`");
  detail::attention_registry().add(std::move(kind));
  return true;
}

std::vector<AttentionKind> attention_kinds() { return detail::attention_registry().rows(); }

std::unique_ptr<LayerAttention> make_attention(const ModelConfig& config, int64_t layer) {
  const AttentionKind& kind = detail::attention_registry().at(detail::attention_name(config.attention));
  return kind.make({config, layer, detail::attention_argument(config.attention)});
}

}  // namespace flashgrad::gpt
