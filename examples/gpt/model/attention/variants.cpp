// The kinds of attention that only change the scores or the mask.
#include <flashgrad/gpt/attention_registry.h>
#include <flashgrad/ops/creation.h>
#include <flashgrad/ops/variants.h>

namespace flashgrad::gpt {
namespace {

class RelativeBias : public VariantAttention {
 public:
  RelativeBias(int64_t heads, int64_t distances) : bias_(parameter("bias", zeros({heads, distances}))) {}

  Variant variant() const override {
    return {.score = [bias = bias_](const Expr& score, const Position& p) {
      return score + at(bias, p.head, clamp(p.query - p.key, 0, bias.size(1) - 1));
    }};
  }

 private:
  Tensor& bias_;
};

}  // namespace

std::vector<AttentionKind> score_and_mask_variants() {
  return {
      {.name = "causal",
       .help = "each token attends to itself and to all before it",
       .make = [](const AttentionSite&) { return fixed_attention({}); }},
      {.name = "alibi",
       .help = "scores fall with distance, at a fixed slope for each head",
       .make = [](const AttentionSite& site) { return fixed_attention(variants::alibi(site.config.heads)); }},
      {.name = "softcap",
       .argument = {.label = "CAP", .by_default = 30},
       .help = "tanh keeps scores between -CAP and CAP (30 by default)",
       .make = [](const AttentionSite& site) { return fixed_attention(variants::soft_cap(site.argument)); }},
      {.name = "window",
       .argument = {.label = "N", .whole = true},
       .help = "each token attends to the last N tokens",
       .make =
           [](const AttentionSite& site) {
             return fixed_attention(variants::sliding_window(static_cast<int64_t>(site.argument)));
           }},
      {.name = "relative",
       .argument = {.label = "N", .whole = true, .by_default = 32},
       .help = "each head learns a bias for each of N distances (32 by default)",
       .make =
           [](const AttentionSite& site) {
             return std::make_unique<RelativeBias>(site.config.heads, static_cast<int64_t>(site.argument));
           }},
  };
}

}  // namespace flashgrad::gpt
