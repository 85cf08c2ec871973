#include "../attention_registry.h"

#include <cmath>

#include "../util/strings.h"
#include "registry.h"
#include "trials.h"

namespace flashgrad::gpt {
namespace {

std::map<std::string, AttentionKind>& registry() {
  static std::map<std::string, AttentionKind> kinds;
  return kinds;
}

class FixedAttention : public LayerAttention {
 public:
  explicit FixedAttention(Variant variant) : variant_(std::move(variant)) {}
  Variant variant() const override { return variant_; }

 private:
  Variant variant_;
};

const AttentionKind& kind_of(const std::string& text) {
  if (const AttentionKind* kind = detail::find_attention_kind(text)) return *kind;
  std::string choices;
  for (const auto& [name, kind] : registry()) choices += (choices.empty() ? "" : ", ") + kind.usage();
  throw Error("--attention must be one of " + choices + ", not \"" + text + "\"");
}

double argument_of(const std::string& text) {
  const AttentionKind& kind = kind_of(text);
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

}  // namespace

std::unique_ptr<LayerAttention> fixed_attention(Variant variant) {
  return std::make_unique<FixedAttention>(std::move(variant));
}

std::string AttentionKind::usage() const {
  if (argument.label.empty()) return name;
  return argument.by_default ? name + "[:" + argument.label + "]" : name + ":" + argument.label;
}

bool register_attention(AttentionKind kind) {
  const std::string name = kind.name;
  const auto found = registry().find(name);
  const bool taken = found != registry().end();
  if (taken && found->second.replaceable == kind.replaceable)
    throw Error("register_attention: \"" + name + "\" is taken");
  detail::check_kind("register_attention", kind);
  if (!taken || found->second.replaceable) registry().insert_or_assign(name, std::move(kind));
  return true;
}

std::vector<AttentionKind> attention_kinds() {
  std::vector<AttentionKind> kinds;
  for (const auto& [name, kind] : registry()) kinds.push_back(kind);
  return kinds;
}

const AttentionKind* detail::find_attention_kind(const std::string& text) {
  const auto found = registry().find(text.substr(0, text.find(':')));
  return found != registry().end() ? &found->second : nullptr;
}

bool detail::is_tested_attention(const std::string& text) {
  // With whether each is replaceable, which a program's own of that name is not.
  static const std::set<std::pair<std::string, bool>> tested = {
      {"alibi", false},  {"causal", false}, {"relative", false},    {"softcap", false},
      {"window", false}, {"delta", true},   {"differential", true}, {"forgetting", true},
      {"gated", true},   {"hybrid", true},  {"sinks", true}};
  const AttentionKind& kind = kind_of(text);
  return tested.contains({kind.name, kind.replaceable});
}

void check_attention_name(const std::string& text) { argument_of(text); }

std::unique_ptr<LayerAttention> make_attention(const ModelConfig& config, int64_t layer) {
  return kind_of(config.attention).make({config, layer, argument_of(config.attention)});
}

}  // namespace flashgrad::gpt
