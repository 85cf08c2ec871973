// --attention relative: each head of each layer learns a bias for each distance.
#include <flashgrad/gpt/attention_registry.h>
#include <flashgrad/ops/creation.h>

namespace flashgrad::gpt {
namespace {

class RelativeBias : public LayerAttention {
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

const bool registered = register_attention({
    .name = "relative",
    .argument = {.label = "N", .whole = true, .by_default = 32},
    .help = "each head learns a bias for each of N distances (32 by default)",
    .make =
        [](const AttentionSite& site) {
          return std::make_unique<RelativeBias>(site.config.heads, static_cast<int64_t>(site.argument));
        },
});

}  // namespace
}  // namespace flashgrad::gpt
