// --attention gated (Qiu et al., 2025): attention's output times a sigmoid gate computed from the layer's input.
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/attention_registry.h>

namespace flashgrad::gpt {
namespace {

class Gated : public LayerAttention {
 public:
  explicit Gated(const ModelConfig& config)
      : gate_(add("gate", nn::Linear(config.width, config.attention_width(), {.bias = false}))) {}

  Tensor attend(const AttentionInput& in) const override { return LayerAttention::attend(in) * sigmoid(gate_(in.x)); }
  Role role(const Tensor& /*parameter*/) const override { return {Role::matrix}; }

 private:
  nn::Linear& gate_;
};

}  // namespace

AttentionKind gated_attention() {
  return {.name = "gated",
          .help = "a learned sigmoid gate on attention's output",
          .make = [](const AttentionSite& site) { return std::make_unique<Gated>(site.config); }};
}

}  // namespace flashgrad::gpt
